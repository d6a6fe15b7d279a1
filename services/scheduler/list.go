package scheduler

import (
	"cmp"
	"context"
	"math"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
	// maxPageBytes ends a page early, so that it fits a gRPC client's default limit.
	maxPageBytes = 2 << 20
)

func pageSize(asked int32) int32 { return min(cmp.Or(asked, defaultPageSize), maxPageSize) }

func errPageToken(token string) error {
	return apierr.Invalid.New("page_token: %q is not the next_page_token of an earlier page", token)
}

func parsePageToken(token string) (int64, error) {
	after, err := strconv.ParseInt(cmp.Or(token, "0"), 10, 64)
	if err != nil {
		return 0, errPageToken(token)
	}
	return after, nil
}

func (s *scheduler) ListSandboxes(ctx context.Context, req *airlockv1.ListSandboxesRequest) (*airlockv1.ListSandboxesResponse, error) {
	size := pageSize(req.PageSize)
	after, err := parsePageToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	p := db.SandboxListParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), After: after, PageSize: size + 1, Labels: []string{}, States: []string{}}
	if p.IDPrefix, p.NewestFirst = req.IdPrefix, req.NewestFirst; p.NewestFirst {
		p.After = cmp.Or(after, math.MaxInt64)
	}
	for _, label := range req.Label {
		key, value, ok := strings.Cut(label, "=")
		if !ok || strings.Contains(label, "\x00") {
			return nil, apierr.Invalid.New("label: write %q as KEY=VALUE", label)
		}
		p.Labels = append(p.Labels, string(encodeMap(map[string]string{key: value})))
	}
	for _, state := range req.State {
		p.States = append(p.States, strings.ToLower(state.String()))
	}
	rows, err := s.db.SandboxList(ctx, p)
	if err != nil {
		return nil, err
	}

	resp, bytes := new(airlockv1.ListSandboxesResponse), 0
	for i, row := range rows {
		if i == int(size) || bytes > maxPageBytes {
			resp.NextPageToken = strconv.FormatInt(rows[i-1].Seq, 10)
			break
		}
		sb, err := toProto(db.Sandbox(row))
		if err != nil {
			return nil, err
		}
		resp.Sandboxes, bytes = append(resp.Sandboxes, sb), bytes+proto.Size(sb)
	}
	return resp, nil
}
