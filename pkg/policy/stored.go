package policy

import (
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// ReadCap reads a cap as the record has it. Nil stands for none.
func ReadCap(stored []byte) (*airlockv1.EgressPolicy, error) {
	if stored == nil {
		return nil, nil
	}
	rules := new(airlockv1.EgressPolicy)
	return rules, protojson.Unmarshal(stored, rules)
}
