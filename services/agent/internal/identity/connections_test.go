package identity

import (
	"fmt"
	"testing"

	"github.com/airlock/airlock/services/agent/internal/sockets"
)

func FuzzOutward(f *testing.F) {
	const table = `  sl  local_address rem_address   st
   0: 00000000:1F90 00000000:0000 0A
   1: 02004064:C350 010012C6:01BB 01
   2: 0100007F:C351 0100007F:1F90 01
   3: 02004064:C352 02004064:1F90 01
   4: 0000000000000000FFFF000002004064:C353 0000000000000000FFFF0000020012C6:1538 01
   5: 02004064:C354 010012C6:01BB 06
`
	if got, want := fmt.Sprint(outward(sockets.Parse(table))), "[{100.64.0.2:50000 198.18.0.1:443 01} {100.64.0.2:50003 198.18.0.2:5432 01}]"; got != want {
		f.Errorf("got %s, want %s", got, want)
	}
	f.Add(table)
	f.Fuzz(func(t *testing.T, table string) {
		for _, ends := range outward(sockets.Parse(table)) {
			if !ends.Local.Addr().Is4() || !ends.Remote.Addr().Is4() {
				t.Fatalf("netlink would be given %v", ends)
			}
		}
	})
}
