package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os/signal"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/ports"
	"github.com/airlock/airlock/pkg/rawtext"
)

// parseForward reads [LOCAL:]PORT, where a LOCAL that is empty or 0 is any free one.
func parseForward(text string) (local, port int32, err error) {
	here, there, both := strings.Cut(text, ":")
	if !both {
		there = here
	}
	if port, err = ports.Parse(there); err == nil && here != "" && here != "0" {
		local, err = ports.Parse(here)
	}
	return local, port, err
}

func forwardCommand() *cobra.Command {
	var address string
	cmd := &cobra.Command{
		Use: "port-forward ID [LOCAL:]PORT...", Short: "Carry TCP connections from this machine to a sandbox, and print where they are taken", Args: wantCommand(1),
		Example: "  airlock port-forward $id 5432\n  airlock port-forward $id 8080:80 :9229    # :9229 takes any free port",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			sb, err := c.GetSandbox(ctx, &airlockv1.GetSandboxRequest{Id: rawtext.Encode(args[0])})
			if err != nil {
				return err
			}
			stopped, stop := signal.NotifyContext(ctx, endingSignals...)
			defer stop()
			group, ctx := errgroup.WithContext(stopped)
			for _, text := range args[1:] {
				local, port, err := parseForward(text)
				if err != nil {
					return err
				}
				listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(address, strconv.Itoa(int(local))))
				if err != nil {
					return fmt.Errorf("%w; choose another with LOCAL:%d", err, port)
				}
				context.AfterFunc(ctx, func() { listener.Close() })
				fmt.Println(listener.Addr())
				group.Go(func() error {
					for {
						conn, err := listener.Accept()
						if err != nil {
							return err
						}
						go forward(ctx, c, conn.(*net.TCPConn), sb.Id, port)
					}
				})
			}
			if err := group.Wait(); stopped.Err() == nil {
				return err
			}
			return nil
		}),
	}
	cmd.Flags().StringVar(&address, "address", "127.0.0.1", "the `address` to listen on; whoever reaches it reaches the port")
	return cmd
}

func forward(ctx context.Context, c *client.Client, here *net.TCPConn, sandbox string, port int32) {
	defer here.Close()
	there, err := c.DialPort(ctx, sandbox, port)
	if err == nil {
		defer there.Close()
		go func() {
			if _, err := io.Copy(there, here); err == nil {
				_ = there.CloseWrite() // Reading fails too.
			} else {
				there.Close()
			}
		}()
		if _, err = io.Copy(here, there); err == nil {
			_, _ = here.CloseWrite(), there.Wait() // The answer is whole.
			return
		}
	} else if ctx.Err() == nil {
		complain(err)
	}
	_ = here.SetLinger(0) // A cut must not look like the end.
}

func previewCommand() *cobra.Command {
	var public, private bool
	token := new(airlockv1.CreateTokenRequest)
	cmd := &cobra.Command{
		Use: "preview ID PORT", Short: "Print a link that opens a sandbox's web server in a browser", Args: wantArgs(2),
		Example: "  airlock preview $id 8000             # a private link, for an hour\n  airlock preview $id 8000 --public    # until --private",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			port, err := ports.Parse(args[1])
			if err != nil {
				return err
			}
			sb, err := c.GetSandbox(ctx, &airlockv1.GetSandboxRequest{Id: rawtext.Encode(args[0])})
			if err == nil && (public || private) && ports.Among(sb.PublicPorts, port) != public {
				to := &airlockv1.Sandbox{PublicPorts: ports.Without(sb.PublicPorts, port)}
				if public {
					to.PublicPorts = append(to.PublicPorts, fmt.Sprint(port))
				}
				sb, err = c.UpdateSandbox(ctx, &airlockv1.UpdateSandboxRequest{Id: sb.Id, Sandbox: to, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"public_ports"}}})
			}
			if err != nil {
				return err
			}
			link, err := c.PreviewURL(ctx, sb.Id, port)
			if err == nil && !ports.Among(sb.PublicPorts, port) {
				var key *airlockv1.Key
				token.SandboxId, token.Port = sb.Id, &port
				key, err = c.CreateToken(ctx, token)
				link.RawQuery = ports.TokenParameter + "=" + key.GetSecret()
			}
			if err == nil {
				_, err = fmt.Println(link)
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&public, "public", false, "let anyone who can reach the gateway open that port")
	cmd.Flags().BoolVar(&private, "private", false, "undo --public")
	cmd.Flags().Var(durationFlag(&token.Ttl), "ttl", "how long a private link lasts, up to a day (default 1h)")
	cmd.MarkFlagsMutuallyExclusive("public", "private")
	return cmd
}
