package sandboxes

import (
	"encoding/json"
	"maps"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/ports"
)

// millis is a duration as it is stored, where zero means never.
func millis(d *durationpb.Duration, unset time.Duration) int64 {
	if d == nil {
		return unset.Milliseconds()
	}
	return (d.AsDuration() + time.Millisecond - 1).Milliseconds()
}

// duration undoes millis.
func duration(millis int64) *durationpb.Duration {
	return durationpb.New(time.Duration(millis) * time.Millisecond)
}

func checkpointMillis(d *durationpb.Duration) (int64, error) {
	if interval := d.AsDuration(); interval != 0 && interval < minCheckpointInterval {
		return 0, apierr.Invalid.New("checkpoint_interval: want at least %s, or zero for no checkpoints",
			minCheckpointInterval)
	}
	return millis(d, 0), nil
}

func checkPorts(ranges []string) ([]string, error) {
	for _, text := range ranges {
		if _, _, err := ports.ParseRange(text); err != nil {
			return nil, apierr.Invalid.New("public_ports: %v", err)
		}
	}
	return append([]string{}, ranges...), nil
}

func encodeMap(m map[string]string) []byte {
	if m == nil {
		return []byte("{}")
	}
	data, _ := json.Marshal(m) // Strings always marshal.
	return data
}

// mergeEnv lays a request's variables over a capture's, less those that secrets now fill.
func mergeEnv(saved []byte, given, secrets map[string]string) (map[string]string, error) {
	env := map[string]string{}
	if err := json.Unmarshal(saved, &env); err != nil {
		return nil, err
	}
	maps.DeleteFunc(env, func(name, _ string) bool { return secrets[name] != "" })
	maps.Copy(env, given)
	return env, nil
}
