// This example runs a command in a new sandbox. After `eval "$(airlock env)"`: go run ./docs/examples/go
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
)

func main() {
	ctx := context.Background()
	c, err := client.FromEnv()
	if err != nil {
		log.Fatal(err)
	}
	sandbox, err := c.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{})
	if err != nil {
		log.Fatal(err)
	}
	result, err := c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sandbox.Id, Command: "echo $((6 * 7))"})
	if _, failed := c.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: sandbox.Id}); err != nil || failed != nil {
		log.Fatal(err, failed)
	}
	fmt.Print(result.Stdout)
}
