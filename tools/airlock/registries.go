package main

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/rawtext"
)

type registryCredential = airlockv1.CreateBuildRequest_Credential

// credentials are for the registries of these images alone: those given, or else Docker's.
func (s *buildSource) credentials(images []string) (all []*registryCredential, err error) {
	var registries []name.Registry
	for _, image := range images {
		if ref, err := name.ParseReference(image); err == nil && !slices.Contains(registries, ref.Context().Registry) {
			registries = append(registries, ref.Context().Registry)
		}
	}
	if s.username != "" {
		given, err := s.givenCredential(registries)
		if err != nil {
			return nil, err
		}
		all = append(all, given)
	}
	for _, registry := range registries {
		var config *authn.AuthConfig
		stored, err := authn.DefaultKeychain.Resolve(registry)
		if err == nil {
			config, err = stored.Authorization()
		}
		if err != nil {
			// The image may well be public.
			complain(fmt.Errorf("going on without Docker's credentials for %s: %w", registry, err))
		} else if config.Password != "" || config.IdentityToken != "" {
			all = append(all, &registryCredential{Registry: registry.RegistryStr(), Username: config.Username, Password: config.Password, IdentityToken: config.IdentityToken})
		}
	}
	return all, nil
}

func (s *buildSource) givenCredential(registries []name.Registry) (*registryCredential, error) {
	if s.registry == "" && len(registries) != 1 {
		return nil, fmt.Errorf("the build reads from %d registries; say with --registry which one --username is for", len(registries))
	}
	if s.registry == "" {
		s.registry = registries[0].RegistryStr()
	}
	password, err := io.ReadAll(io.LimitReader(os.Stdin, 1<<20))
	return &registryCredential{Registry: rawtext.Encode(s.registry), Username: rawtext.Encode(s.username), Password: rawtext.Encode(strings.TrimRight(string(password), "\r\n"))}, err
}
