package cgroup

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
)

func TestLocate(t *testing.T) {
	const at = "/sys/fs/cgroup/memory"
	for _, c := range []struct{ root, path, want string }{
		{"/", "/pods/a", at + "/pods/a"},
		{"/", "", at},
		{"/pods/a", "/pods/a", at},
		{"/pods", "/pods/a", at + "/a"},
		{"/pods/b", "/pods/a", ""},
	} {
		mounts := []*procfs.MountInfo{{Root: "/hidden", MountPoint: at}, {Root: c.root, MountPoint: at}}
		if got, err := locate(c.path, at, mounts); got != c.want || (err == nil) != (got != "") {
			t.Errorf("%+v gave %q, %v", c, got, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("/sys/fs/cgroup/a\n/sys/fs/cgroup/a\n/sys/fs/cgroup/a")
	f.Add("/sys/fs/cgroup/../../../etc\n/sys/fs/cgroup/a\n/sys/fs/cgroup/a")
	f.Fuzz(func(t *testing.T, text string) {
		g, err := Parse(text)
		if err == nil && (g.String() != text || !strings.HasPrefix(g.Child("x").dir("memory"), mountPoint+"/")) {
			t.Errorf("%q gave %q", text, g)
		}
	})
}

func TestADelegatedGroupTakesLimitedChildrenBesideItsProcess(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("this needs root")
	}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	outer, err := Top("airlock-test-" + strconv.Itoa(os.Getpid()))
	check(err)
	unit := outer.Child("unit")
	check(errors.Join(outer.CreateParent(), unit.mkdir()))
	ours := unit.Child("ours")
	t.Cleanup(func() {
		for _, g := range []Group{ours.Child("vm"), ours, unit.Child(leaf), unit, outer} {
			check(g.Destroy())
		}
	})
	holder := exec.Command("sleep", "600")
	check(holder.Start())
	go holder.Wait() //nolint:errcheck // Destroy ends it.
	for _, dir := range unit.dirs {
		check(writeFile(dir+"/cgroup.procs", strconv.Itoa(holder.Process.Pid)))
	}

	t.Setenv(setting, "/airlock-test-"+strconv.Itoa(os.Getpid())+"/unit")
	for range 2 {
		base, err := Base()
		check(errors.Join(err, base.Child("ours").CreateParent()))
	}
	check(ours.Child("vm").Create(Limits{MilliCPUs: 1000, MemoryBytes: 64 << 20, Threads: 10}))
	for bytes, want := range map[int64]string{64 << 20: "67108864\n", 0: "max\n"} {
		check(ours.SetHigh(bytes))
		if got, _ := os.ReadFile(ours.dir("memory") + "/memory.high"); ours.v2 && string(got) != want {
			t.Errorf("memory.high is %q, want %q", got, want)
		}
	}
	if !slices.Contains(unit.Children(), "ours") {
		t.Errorf("the unit has %q", unit.Children())
	}
	for _, bad := range []string{"relative", "/airlock-test-missing"} {
		t.Setenv(setting, bad)
		if _, err := Base(); err == nil || !strings.Contains(err.Error(), setting) {
			t.Errorf("%s gave %v", bad, err)
		}
	}
}
