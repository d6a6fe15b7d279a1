package authority

import (
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nkeys"

	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/mtls"
)

// natsUser gives nothing to the roles that are not on the bus.
func (a *Authority) natsUser(role mtls.Role, name string, life time.Duration) ([]byte, error) {
	if role != mtls.Worker && role != mtls.Scheduler {
		return nil, nil
	}
	user, err := nkeys.CreateUser()
	if err != nil {
		return nil, err
	}
	public, err1 := user.PublicKey()
	seed, err2 := user.Seed()
	claims := jwt.NewUserClaims(public)
	claims.Name, claims.Expires = string(role)+" "+name, time.Now().Add(life).Unix()
	if role == mtls.Worker {
		claims.Pub.Allow, claims.Sub.Allow = bus.WorkerSubjects(name)
		claims.Resp = &jwt.ResponsePermission{MaxMsgs: 1, Expires: bus.AnswerLife}
	}
	token, err3 := claims.Encode(a.account)
	return block(mtls.NATSBlock, fmt.Appendf(nil, "%s %s", token, seed)), errors.Join(err1, err2, err3)
}

// NATSConfig is the part of a NATS server's configuration that lets in our users
// and no others. It holds no secret.
func (a *Authority) NATSConfig() (string, error) {
	// Its one job is to vouch for the account, so its key is not kept.
	operator, err := nkeys.CreateOperator()
	if err != nil {
		return "", err
	}
	operatorKey, err1 := operator.PublicKey()
	accountKey, err2 := a.account.PublicKey()
	operatorJWT, err3 := jwt.NewOperatorClaims(operatorKey).Encode(operator)
	accountJWT, err4 := jwt.NewAccountClaims(accountKey).Encode(operator)
	return fmt.Sprintf("max_payload: %d\nauthorization { timeout: 30 }\noperator: %q\nresolver: MEMORY\nresolver_preload: { %s: %q }\n",
		limits.RequestBytes, operatorJWT, accountKey, accountJWT), errors.Join(err1, err2, err3, err4)
}
