package snapshot

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// keyDeadline rides out a restart of the broker.
const keyDeadline = 15 * time.Second

// AskForTemplates gives the space of a tenant's templates, in the same store.
// That is the public one while the broker is of a release that has no such keys.
func (s *Space) AskForTemplates(
	ctx context.Context, broker fleetv1.TemplateKeyServiceClient, tenant string,
) (*Space, error) {
	ctx, cancel := context.WithTimeout(ctx, keyDeadline)
	defer cancel()
	resp, err := broker.GetTemplateKey(ctx, &fleetv1.GetTemplateKeyRequest{Tenant: tenant}, grpc.WaitForReady(true))
	if status.Code(err) == codes.Unimplemented {
		return s.Public(), nil
	}
	if err != nil {
		return nil, apierr.Unavailable.New("the broker gave no key for the template (%s); try again", apierr.Message(err))
	}
	return Private(s.store, s.storeID, resp.KeyId, resp.Key), nil
}

// ManifestKeyID is what a manifest over this space's chunks has for its key.
func (s *Space) ManifestKeyID() string {
	if s.keyID == PublicKeyID {
		return ""
	}
	return s.keyID
}

// TemplateOf gives those fields of an origin's manifest that a tenant has written.
func TemplateOf(m *snapshotv1.Manifest) *snapshotv1.Manifest {
	return &snapshotv1.Manifest{
		TemplateEnv:     m.TemplateEnv,
		TemplateUser:    m.TemplateUser,
		TemplateWorkdir: m.TemplateWorkdir,
		TemplateStart:   m.TemplateStart,
	}
}

// WithoutTemplate gives all other fields.
func WithoutTemplate(m *snapshotv1.Manifest) *snapshotv1.Manifest {
	m = proto.CloneOf(m)
	m.TemplateEnv = nil
	m.TemplateUser = ""
	m.TemplateWorkdir = ""
	m.TemplateStart = nil
	return m
}

// SealTemplate gives an origin's manifest this space's key, and a sealed copy of what TemplateOf gives.
func (s *Space) SealTemplate(m *snapshotv1.Manifest) error {
	if m.KeyId = s.ManifestKeyID(); m.KeyId == "" {
		return nil
	}
	data, err := proto.Marshal(TemplateOf(m))
	m.SealedTemplateId = s.ChunkID(data)
	m.SealedTemplate = s.seal(m.SealedTemplateId, data)
	return err
}

// OpenTemplate puts back into an origin's manifest what SealTemplate has sealed.
func (s *Space) OpenTemplate(m *Manifest) error {
	if m.KeyId == "" {
		return nil
	}
	data, err := s.Under(m.KeyId).unseal(m.SealedTemplateId, m.SealedTemplate)
	if err == nil {
		err = proto.UnmarshalOptions{Merge: true}.Unmarshal(data, m.Manifest)
	}
	if err != nil {
		return damaged(s.Public().path(manifests, m.Digest), err)
	}
	return nil
}
