#!/bin/sh
# Makes the fleet's credentials in /fleet, once, and puts into each service's volume
# what that service needs.
# shellcheck disable=SC2094 # give writes to another folder than it reads from.
set -eu
umask 077
cd /fleet
airlockd init . --nats nats --gateway "$AIRLOCK_HOSTS"
for name in postgres s3 s3-reader; do
	[ -s $name.password ] || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >$name.password
done

# give SERVICE FILE stores standard input.
give() {
	cat >"/volumes/$1/.new"
	case $1 in worker-*) ;; *) chown 65534:65534 "/volumes/$1" "/volumes/$1/.new" ;; esac
	mv "/volumes/$1/.new" "/volumes/$1/$2"
}

give postgres password <postgres.password
give nats nats.conf <nats.conf
give nats nats.pem <nats.pem
give gateway gateway.pem <gateway.pem
give scheduler authority.pem <authority.pem
give scheduler operator.sha256 <operator.sha256
give s3 s3.json <<JSON
{"identities": [
  {"name": "airlock", "actions": ["Read", "Write", "List"],
   "credentials": [{"accessKey": "airlock", "secretKey": "$(cat s3.password)"}]},
  {"name": "reader", "actions": ["Read", "List"],
   "credentials": [{"accessKey": "reader", "secretKey": "$(cat s3-reader.password)"}]}
]}
JSON
for service in scheduler broker; do
	echo "*:*:*:airlock:$(cat postgres.password)" | give $service pgpass
done
s3_key() { printf '[default]\naws_access_key_id = %s\naws_secret_access_key = %s\n' "$1" "$(cat "$2")"; }
s3_key airlock s3.password | give scheduler s3-key
for service in worker-1 worker-2; do
	s3_key reader s3-reader.password | give $service s3-key
done
for service in gateway broker builder worker-1 worker-2; do
	token=$(AIRLOCK_AUTHORITY_FILE=authority.pem airlockd token "${service%-*}" $service)
	echo "$token" | give $service token
done
chown 65534:65534 /volumes/egress-*
