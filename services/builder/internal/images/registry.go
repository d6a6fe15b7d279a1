package images

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
)

const (
	// silence is how long a registry may send nothing.
	silence = 2 * time.Minute
	// maxRequests for manifests and tokens leave room for retries, and for tokens that lapse.
	maxRequests = 100
)

// NewTransport meets the rules of egress on every connection, and so for redirects,
// token servers and foreign layers too.
func NewTransport(d *outbound.Dialer) *http.Transport {
	transport := &http.Transport{
		TLSClientConfig: d.TLS(""), TLSHandshakeTimeout: 30 * time.Second, IdleConnTimeout: 30 * time.Second, DisableCompression: true,
		MaxResponseHeaderBytes: 1 << 20, ReadBufferSize: 256 << 10,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			host, portText, _ := net.SplitHostPort(address)
			port, err := strconv.ParseUint(portText, 10, 16)
			if err != nil {
				return nil, fmt.Errorf("%q is not a host and a port", address)
			}
			t := policy.Target{Name: host, Port: uint16(port)}
			if addr, err := netip.ParseAddr(host); err == nil {
				t.Name, t.Addr = "", addr
			}
			conn, _, err := d.Dial(ctx, t, new(policy.Policy))
			if err != nil {
				return nil, fmt.Errorf("%s: %w", host, err)
			}
			return impatient{conn}, nil
		},
	}
	noRules := func() *policy.Policy { return new(policy.Policy) }
	d.ProxyPlainHTTP(transport, noRules, func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := d.DialProxy(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return impatient{conn}, nil
	})
	return transport
}

type impatient struct{ net.Conn }

func (c impatient) Read(p []byte) (int, error) {
	_ = c.SetReadDeadline(time.Now().Add(silence)) // Reading fails too.
	return c.Conn.Read(p)
}

// sparing bounds all that a pull reads but its blobs. The library would parse 100 MiB,
// and follow indexes without end.
type sparing struct {
	http.RoundTripper
	requests atomic.Int32
}

func (s *sparing) RoundTrip(r *http.Request) (*http.Response, error) {
	first := r
	for first.Response != nil {
		first = first.Response.Request
	}
	if path.Base(path.Dir(first.URL.Path)) == "blobs" && strings.HasPrefix(path.Base(first.URL.Path), "sha256:") {
		return s.RoundTripper.RoundTrip(r)
	}
	if s.requests.Add(1) > maxRequests {
		return nil, errors.New("the registry leads on and on")
	}
	resp, err := s.RoundTripper.RoundTrip(r)
	if err == nil {
		resp.Body = http.MaxBytesReader(nil, resp.Body, maxJSONBytes)
	}
	return resp, err
}

// keychain gives each credential to its own registry alone.
type keychain []*airlockv1.CreateBuildRequest_Credential

func (k keychain) Resolve(target authn.Resource) (authn.Authenticator, error) {
	for _, c := range k {
		if registry, err := name.NewRegistry(c.Registry); err == nil && registry.RegistryStr() == target.RegistryStr() {
			return authn.FromConfig(authn.AuthConfig{Username: c.Username, Password: c.Password, IdentityToken: c.IdentityToken}), nil
		}
	}
	return authn.Anonymous, nil
}

// Pull reads an image's manifest and configuration. Its layers are read when they are opened.
func Pull(ctx context.Context, via http.RoundTripper, reference string, credentials []*airlockv1.CreateBuildRequest_Credential) (*Image, error) {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return nil, errors.New("it is not an image's name, such as registry.example.com/team/app:1.2")
	}
	image, err := pull(ref, remote.WithContext(ctx), remote.WithTransport(&sparing{RoundTripper: via}), remote.WithPlatform(platform), remote.WithAuthFromKeychain(keychain(credentials)))
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, fmt.Errorf("its manifest is over %d MiB", maxJSONBytes>>20)
	}
	if refusal, ok := errors.AsType[*outbound.RefusedError](err); ok {
		return nil, fmt.Errorf("the registry, or a host that it sent us to, was refused: %w", refusal)
	}
	if answer, ok := errors.AsType[*transport.Error](err); ok && (answer.StatusCode == http.StatusUnauthorized || answer.StatusCode == http.StatusForbidden) {
		return nil, fmt.Errorf("%s has no such image, or wants other credentials; log in with `docker login`, or give --username and --password-stdin", ref.Context().RegistryStr())
	}
	return image, err
}

func pull(ref name.Reference, options ...remote.Option) (*Image, error) {
	found, err := remote.Image(ref, options...)
	if err != nil {
		return nil, err
	}
	manifest, err1 := found.Manifest()
	digest, err2 := found.Digest()
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	if !manifest.Config.MediaType.IsConfig() || manifest.Config.Size < 0 || manifest.Config.Size > maxJSONBytes {
		return nil, fmt.Errorf("it is not a container image, or its configuration is over %d MiB", maxJSONBytes>>20)
	}
	config, err := found.RawConfigFile()
	if err != nil {
		return nil, err
	}
	var layers []Layer
	for _, described := range manifest.Layers[:min(len(manifest.Layers), maxLayers+1)] {
		layer, err := found.LayerByDigest(described.Digest)
		if err != nil {
			return nil, err
		}
		layers = append(layers, Layer{described.Size, layer.Compressed})
	}
	image, err := newImage(config, layers)
	if err == nil {
		image.Digest = digest.String()
	}
	return image, err
}
