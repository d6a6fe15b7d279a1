// Package template is how versions of templates are stored, and how they are named.
package template

import (
	"crypto/sha256"
	"fmt"
	"maps"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/shape"
)

const (
	// format is the first byte of a stored version.
	format = 1
	// maxBytes lets those of all pools fit into one message to a worker.
	maxBytes = 128 << 10
)

// BaseEnv is the variables of the template Base.
func BaseEnv() map[string]string { return map[string]string{"LANG": "C.UTF-8"} }

// Version is a version with the bytes that its digest comes from.
type Version struct {
	*snapshotv1.Template
	Digest string
	Bytes  []byte
}

// Encode seals a version, which must not change afterwards.
func Encode(t *snapshotv1.Template) (*Version, error) {
	data, err := proto.MarshalOptions{Deterministic: true}.MarshalAppend([]byte{format}, t)
	if err != nil {
		return nil, err
	}
	if len(data) > maxBytes {
		return nil, apierr.TooLarge.New("the template's variables, labels and commands take %d bytes, and %d are allowed; put the large ones in files", len(data), maxBytes)
	}
	return Decode(data)
}

// Decode lets through no disk's name that could lead out of a folder.
func Decode(data []byte) (*Version, error) {
	if len(data) == 0 || data[0] != format {
		return nil, apierr.Incompatible.New("the template has the format %v, and this release reads [%d]; run a later release", data[:min(1, len(data))], format)
	}
	v := &Version{Template: new(snapshotv1.Template), Digest: fmt.Sprintf("%s%x", digestPrefix, sha256.Sum256(data)), Bytes: data}
	valid := proto.Unmarshal(data[1:], v.Template) == nil && (v.Root == "") != (v.Snapshot == "")
	for _, sum := range []string{v.Root, v.Layer, v.Snapshot} {
		valid = valid && (sum == "" || IsDigest(digestPrefix+sum))
	}
	if !valid {
		return nil, apierr.Damaged.New("the template %s is malformed", v.Digest)
	}
	return v, nil
}

// Disks lists the SHA-256 of its disks.
func (v *Version) Disks() []string {
	disks := []string{}
	for _, sum := range []string{v.Root, v.Layer} {
		if sum != "" {
			disks = append(disks, sum)
		}
	}
	return disks
}

// Shape is the version at its own size.
func (v *Version) Shape() shape.Shape {
	return shape.Shape{Template: v.Digest, CPUs: v.Cpus, MemoryMiB: v.MemoryMib, DiskMiB: v.DiskMib}
}

// Env is what its commands get: its variables, and the placeholders that it declares.
func (v *Version) Env() map[string]string {
	env := map[string]string{}
	maps.Copy(env, v.Config.GetEnv())
	for variable, secret := range v.WarmStart.GetSecrets() {
		env[variable] = credential.Placeholder(secret)
	}
	return env
}
