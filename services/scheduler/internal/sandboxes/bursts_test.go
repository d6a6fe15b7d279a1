package sandboxes

import (
	"math/rand"
	"reflect"
	"slices"
	"testing"
	"testing/quick"

	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// A column that only the single insert has would be lost in bursts alone.
func TestAGroupedInsertHasEveryColumn(t *testing.T) {
	forEachRow := []string{"ID", "Name", "Worker", "Env", "Labels", "ExpireTime", "IdempotencyKey", "Fingerprint", "Mounts"}
	random := rand.New(rand.NewSource(1))
	for _, field := range reflect.VisibleFields(reflect.TypeFor[db.SandboxInsertParams]()) {
		if slices.Contains(forEachRow, field.Name) {
			continue
		}
		var one db.SandboxInsertParams
		set := reflect.ValueOf(&one).Elem().FieldByName(field.Name)
		for set.IsZero() {
			value, _ := quick.Value(field.Type, random)
			set.Set(value)
		}
		got := reflect.ValueOf(paramsOfAlike(one)).FieldByName(field.Name)
		if !got.IsValid() || !reflect.DeepEqual(got.Interface(), set.Interface()) {
			t.Errorf("%s is not passed on", field.Name)
		}
	}
}
