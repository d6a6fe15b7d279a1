package e2b

import (
	"net/http"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/names"
)

// volumeMount is how the SDKs ask for a volume. They have no read-only form, so each is a writer.
type volumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

func mountsFor(asked []volumeMount) (mounts []*airlockv1.VolumeMount) {
	for _, m := range asked {
		mounts = append(mounts, &airlockv1.VolumeMount{Volume: m.Name, Path: m.Path})
	}
	return mounts
}

func describeMounts(sb *airlockv1.Sandbox) []volumeMount {
	described := []volumeMount{}
	for _, m := range sb.Volumes {
		described = append(described, volumeMount{Name: m.Volume, Path: m.Path})
	}
	return described
}

func volumeID(r *http.Request) string { return strings.ToValidUTF8(r.PathValue("id"), "?") }

func (e *Edge) createVolume(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct{ Name string }
	if err := readBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	v, err := e.api.CreateVolume(r.Context(), &airlockv1.CreateVolumeRequest{Name: in.Name})
	if err != nil {
		return 0, nil, err
	}
	answer, err := e.openVolume(r, v)
	return http.StatusCreated, answer, err
}

func (e *Edge) getVolume(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	v, err := e.api.GetVolume(r.Context(), &airlockv1.GetVolumeRequest{Id: volumeID(r)})
	if err != nil {
		return 0, nil, err
	}
	answer, err := e.openVolume(r, v)
	return http.StatusOK, answer, err
}

// openVolume gives what an SDK needs to use a volume's files.
func (e *Edge) openVolume(r *http.Request, v *airlockv1.Volume) (object, error) {
	req := &airlockv1.CreateTokenRequest{SandboxId: names.VolumePrefix + v.Id, Lasting: true}
	token, err := e.api.CreateToken(r.Context(), req)
	return object{"volumeID": v.Id, "name": v.Name, "token": token.GetSecret()}, err
}

func (e *Edge) listVolumes(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	found := []object{}
	for v, err := range e.api.Volumes(r.Context()) {
		if err != nil {
			return 0, nil, err
		}
		found = append(found, object{"volumeID": v.Id, "name": v.Name})
	}
	return http.StatusOK, found, nil
}

func (e *Edge) deleteVolume(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	_, err := e.api.DeleteVolume(r.Context(), &airlockv1.DeleteVolumeRequest{Id: volumeID(r)})
	return http.StatusNoContent, nil, err
}
