package e2b

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/template"
)

// defaultTag is E2B's word for our "latest".
const defaultTag = "default"

func ourTag(tag string) string {
	if tag == defaultTag {
		return template.Latest
	}
	return tag
}

// templateRef drops a team's name, since a tenant has only its own templates.
func templateRef(id string) string {
	return strings.ToValidUTF8(strings.TrimSuffix(id[strings.LastIndex(id, "/")+1:], ":"+defaultTag), "?")
}

// uuidOf names a version where the SDKs insist on that form.
func uuidOf(digest string) string {
	sum := sha256.Sum256([]byte(digest))
	return fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16])
}

func (e *Edge) deleteTemplate(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	snapshot, err := e.findSnapshot(r.Context(), r.PathValue("id"))
	if err == nil {
		_, err = e.api.DeleteSnapshot(r.Context(), &airlockv1.DeleteSnapshotRequest{Id: snapshot.Id})
	} else if apierr.NoSnapshot.Has(err) {
		_, err = e.api.DeleteTemplate(r.Context(), &airlockv1.DeleteTemplateRequest{Name: templateRef(r.PathValue("id"))})
	}
	return http.StatusNoContent, nil, err
}

// templatePart serves /templates/aliases/NAME and /templates/NAME/tags, whose patterns overlap.
func (e *Edge) templatePart(w http.ResponseWriter, r *http.Request) (int, any, error) {
	id, aliases := r.PathValue("id"), r.PathValue("id") == "aliases"
	if aliases {
		id = r.PathValue("part")
	} else if r.PathValue("part") != "tags" {
		return unknownRoute(w, r)
	}
	ref, ok := template.ParseRef(templateRef(id))
	missing, tags := apierr.NoTemplate.New("there is no template %q", id), []object{}
	if !ok || ref.Name == "" {
		return 0, nil, missing
	}
	for version, err := range e.api.Templates(r.Context(), ref.Name) {
		if err != nil {
			return 0, nil, err
		}
		for _, tag := range version.Tags {
			if ref.Tag != "" && ref.Tag != tag {
				continue
			}
			if missing = nil; tag == template.Latest {
				tag = defaultTag
			}
			tags = append(tags, object{"tag": tag, "buildID": uuidOf(version.Digest), "createdAt": version.CreateTime.AsTime()})
		}
	}
	if aliases {
		return http.StatusOK, object{"templateID": ref.Name, "public": false}, missing
	}
	return http.StatusOK, tags, missing
}

func (e *Edge) addTags(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		Target string
		Tags   []string
	}
	if err := readBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	t, err := e.api.GetTemplate(r.Context(), &airlockv1.GetTemplateRequest{Name: templateRef(in.Target)})
	for i := 0; i < len(in.Tags) && err == nil; i++ {
		_, err = e.api.TagTemplate(r.Context(), &airlockv1.TagTemplateRequest{Name: t.Name + "@" + t.Digest, Target: t.Name + ":" + ourTag(in.Tags[i])})
	}
	return http.StatusCreated, object{"buildID": uuidOf(t.GetDigest()), "tags": in.Tags}, err
}

func (e *Edge) removeTags(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		Name string
		Tags []string
	}
	err := readExactBody(w, r, &in)
	for i := 0; i < len(in.Tags) && err == nil; i++ {
		_, err = e.api.DeleteTemplate(r.Context(), &airlockv1.DeleteTemplateRequest{Name: templateRef(in.Name) + ":" + ourTag(in.Tags[i])})
	}
	return http.StatusNoContent, nil, err
}
