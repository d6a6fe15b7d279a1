package e2b

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
)

const (
	cpuWindow = 200 * time.Millisecond
	// sampleSeconds is how long one of E2B's samples stands for.
	sampleSeconds = 5
)

// metrics gives one sample, of the present, since Airlock keeps no history.
func (e *Edge) metrics(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	sb, err := e.find(r)
	start, _ := strconv.ParseInt(r.URL.Query().Get("start"), 10, 64)
	end, _ := strconv.ParseInt(r.URL.Query().Get("end"), 10, 64)
	if now := time.Now().Unix(); err != nil || isPaused(sb) || start > now || cmp.Or(end, now)+sampleSeconds < now {
		return http.StatusOK, []object{}, err
	}
	ctx, req, meminfo := r.Context(), &airlockv1.GetUsageRequest{SandboxId: sb.Id}, new(strings.Builder)
	before, err1 := e.api.GetUsage(ctx, req)
	began := time.Now()
	daemon.Sleep(ctx, cpuWindow)
	after, err2 := e.api.GetUsage(ctx, req)
	busy := (after.GetCpuTime().AsDuration() - before.GetCpuTime().AsDuration()).Seconds() / time.Since(began).Seconds() / float64(sb.Cpus)
	_, err3 := e.api.Download(ctx, &airlockv1.ReadFileRequest{SandboxId: sb.Id, Path: "/proc/meminfo"}, &capped{meminfo})
	bytesOf := func(field string) (kib int64) {
		_, rest, _ := strings.Cut("\n"+meminfo.String(), "\n"+field+":")
		_, _ = fmt.Sscan(rest, &kib)
		return kib << 10
	}
	return http.StatusOK, []object{{
		"timestamp": began.UTC(), "timestampUnix": began.Unix(), "cpuCount": sb.Cpus, "cpuUsedPct": 100 * min(1, max(0, busy)),
		"memTotal": bytesOf("MemTotal"), "memUsed": bytesOf("MemTotal") - bytesOf("MemAvailable"), "memCache": bytesOf("Cached"),
		"diskUsed": after.GetDiskBytes(), "diskTotal": int64(sb.DiskMib) << 20,
	}}, cmp.Or(err1, err2, err3)
}

// capped takes what a guest says is a small file.
type capped struct{ text *strings.Builder }

func (c *capped) Write(p []byte) (int, error) {
	if c.text.Len()+len(p) > 64<<10 {
		return 0, http.ErrContentLength
	}
	return c.text.Write(p)
}
