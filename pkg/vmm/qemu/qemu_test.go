package qemu_test

import (
	"testing"

	"github.com/airlock/airlock/pkg/testenv"
	"github.com/airlock/airlock/pkg/vmm/vmmtest"
)

func TestDriver(t *testing.T) { vmmtest.Run(t, testenv.Kit(t, "qemu")) }
