package stack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/objects"
)

// storeAccess is how workers and the scheduler reach the object store.
type storeAccess struct {
	workerEnv, schedulerEnv []string
	schedulerBinds          []confine.Bind
}

// isStoreProxySetting leaves out http_proxy. That is often set for Debian's archive alone, and would
// take a store on the local network, and a cloud's own credentials, through the proxy too.
func isStoreProxySetting(name string) bool {
	return strings.EqualFold(name, "HTTPS_PROXY") || strings.EqualFold(name, "NO_PROXY")
}

func checkStoreSetting(ctx context.Context) error {
	_, err := objects.Open(ctx, cmp.Or(os.Getenv("AIRLOCK_BLOB_URL"), "/"))
	return err
}

func (p *plan) prepareStore() (storeAccess, error) {
	location := cmp.Or(os.Getenv("AIRLOCK_BLOB_URL"), filepath.Join(p.dir, "objects"))
	timing := passOn("AIRLOCK_BLOB_GRACE", "AIRLOCK_STORE_FAILED_AFTER")
	dir, isFolder := objects.FolderOf(location)
	if !isFolder {
		env := []string{"AIRLOCK_BLOB_URL=" + location}
		for _, pair := range os.Environ() {
			if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "AWS_") || isStoreProxySetting(name) {
				env = append(env, pair)
			}
		}
		return storeAccess{workerEnv: env, schedulerEnv: append(timing, env...)}, nil
	}
	err := objects.InitFolder(dir)
	if err == nil {
		err = giveFolders(dir, p.user(userScheduler))
	}
	if err != nil {
		return storeAccess{}, fmt.Errorf("AIRLOCK_BLOB_URL: %w", err)
	}
	return storeAccess{
		workerEnv:      []string{"AIRLOCK_BLOB_URL=" + dir},
		schedulerEnv:   append(timing, "AIRLOCK_BLOB_URL="+sandboxedTmp+"/objects"),
		schedulerBinds: []confine.Bind{{Source: dir, Target: "objects", Writable: true}},
	}, nil
}

// giveFolders lets the scheduler collect garbage. Files stay root's, since some
// are links to the images that VMs run on.
func giveFolders(dir string, uid int) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if info, err := root.Stat("."); err != nil || ownerOf(info) == uid {
		return err
	}
	err = fs.WalkDir(root.FS(), ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil || !d.IsDir() || name == "." {
			return err
		}
		return root.Lchown(name, uid, uid)
	})
	return errors.Join(err, root.Chmod(".", 0o700), root.Lchown(".", uid, uid))
}
