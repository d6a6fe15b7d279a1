package secret

import (
	"encoding/json"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const maxLabelBytes = 8192

// CheckSource returns the labels as the record has them, or nil if the old ones are to stay.
func CheckSource(req *airlockv1.SetSourceSecretRequest) (labels []byte, err error) {
	if err := checkValue("value", req.Value); err != nil {
		return nil, err
	}
	size := 0
	for key, text := range req.Labels {
		size += len(key) + len(text)
		if strings.ContainsRune(key+text, 0) {
			return nil, apierr.Invalid.New("labels: they cannot hold U+0000")
		}
		if strings.Contains(key, req.Value) || strings.Contains(text, req.Value) {
			return nil, apierr.Invalid.New("labels: one holds the value, and labels are not kept secret")
		}
	}
	switch {
	case size > maxLabelBytes:
		return nil, apierr.Invalid.New("labels: together they take up to %d bytes", maxLabelBytes)
	case len(req.Labels) > 0:
		return json.Marshal(req.Labels)
	case req.ClearLabels:
		return []byte("{}"), nil
	}
	return nil, nil
}
