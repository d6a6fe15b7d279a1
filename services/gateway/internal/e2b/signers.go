package e2b

import (
	"cmp"
	"container/list"
	"maps"
	"slices"
	"strings"
	"sync"
)

const (
	// maxSigners is how many sandboxes' tokens a gateway keeps.
	maxSigners = 10_000
	// Each API key that connects to a sandbox has a token of its own.
	tokensEach = 4
)

// signers are the tokens that this gateway has seen lately. A signed URL need not name its
// sandbox, so each of these is tried before the scheduler is asked.
type signers struct {
	mu        sync.Mutex
	bySandbox map[string]*list.Element
	// byTenant has each tenant's signers, with the one used last in front.
	byTenant map[string]*list.List
}

// signer's tokens are replaced and never changed, so that a copy can be read without the lock.
type signer struct {
	tenant, sandbox string
	tokens          []string
}

func (s *signers) add(tenant, sandbox, token string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bySandbox == nil {
		s.bySandbox, s.byTenant = map[string]*list.Element{}, map[string]*list.List{}
	}
	known := &signer{sandbox: sandbox}
	if element := s.bySandbox[sandbox]; element != nil {
		known = s.byTenant[element.Value.(*signer).tenant].Remove(element).(*signer)
	} else {
		s.makeRoom()
	}
	known.tenant = tenant
	if s.byTenant[known.tenant] == nil {
		s.byTenant[known.tenant] = list.New()
	}
	s.bySandbox[sandbox] = s.byTenant[known.tenant].PushFront(known)
	if !slices.Contains(known.tokens, token) {
		known.tokens = append([]string{strings.Clone(token)}, known.tokens[:min(len(known.tokens), tokensEach-1)]...)
	}
}

// makeRoom needs s.mu. It takes from the tenant that has the most, so that no tenant pushes out a smaller one.
func (s *signers) makeRoom() {
	if len(s.bySandbox) < maxSigners {
		return
	}
	largest := slices.MaxFunc(slices.Collect(maps.Values(s.byTenant)), byLength)
	delete(s.bySandbox, largest.Remove(largest.Back()).(*signer).sandbox)
}

func byLength(a, b *list.List) int { return cmp.Compare(a.Len(), b.Len()) }

func (s *signers) of(sandbox string) []signer {
	s.mu.Lock()
	defer s.mu.Unlock()
	if element := s.bySandbox[sandbox]; element != nil {
		return []signer{*element.Value.(*signer)}
	}
	return nil
}

// all puts small tenants first, so that a large one does not slow their searches.
func (s *signers) all() []signer {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := make([]signer, 0, len(s.bySandbox))
	for _, own := range slices.SortedFunc(maps.Values(s.byTenant), byLength) {
		for element := own.Front(); element != nil; element = element.Next() {
			all = append(all, *element.Value.(*signer))
		}
	}
	return all
}
