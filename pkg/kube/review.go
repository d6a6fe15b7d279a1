package kube

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
)

// ErrNotValid means that the cluster does not vouch for a token.
var ErrNotValid = errors.New("the token is not one that this cluster has given a pod for that audience")

// Pod is whose a token is.
type Pod struct {
	// Account is "NAMESPACE:NAME".
	Account string
	Name    string
	// These are empty before Kubernetes 1.30.
	Node, NodeUID string
}

// Review asks the cluster about a pod's token.
func (c *Client) Review(ctx context.Context, token, audience string) (Pod, error) {
	var answer struct {
		Status struct {
			Authenticated bool
			Audiences     []string
			User          struct {
				Username string
				Extra    map[string][]string
			}
		}
	}
	question := map[string]any{"spec": map[string]any{"token": token, "audiences": []string{audience}}}
	if err := c.call(ctx, http.MethodPost, "/apis/authentication.k8s.io/v1/tokenreviews", question, &answer); err != nil {
		return Pod{}, err
	}
	status := answer.Status
	extra := func(name string) string {
		return strings.Join(status.User.Extra["authentication.kubernetes.io/"+name], "")
	}
	account, isAccount := strings.CutPrefix(status.User.Username, "system:serviceaccount:")
	if !status.Authenticated || !slices.Contains(status.Audiences, audience) || !isAccount || extra("pod-name") == "" {
		return Pod{}, ErrNotValid
	}
	return Pod{Account: account, Name: extra("pod-name"), Node: extra("node-name"), NodeUID: extra("node-uid")}, nil
}
