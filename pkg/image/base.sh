# shellcheck shell=sh
# Finishes the base template. Runs inside it.
umask 022

useradd --create-home --shell /bin/bash --uid 1000 user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# The whole machine is the throwaway environment, so pip may change it.
cat >/etc/pip.conf <<'END'
[global]
break-system-packages = true
root-user-action = ignore
disable-pip-version-check = true
END

echo 'LANG=C.UTF-8' >/etc/default/locale

# The agent takes these signals as systemd does. Each waits, so that its caller's next command finds the new boot.
# They are in /usr/local, since many packages bring ones that need systemd to be running.
for command in reboot:5 poweroff:4 halt:3; do
	printf '#!/bin/sh\nkill -s RTMIN+%s 1 && exec sleep infinity\n' "${command#*:}" >"/usr/local/sbin/${command%:*}"
	chmod 755 "/usr/local/sbin/${command%:*}"
done
cat >/usr/sbin/shutdown <<'END'
#!/bin/sh
case $* in
'-r now') exec /usr/local/sbin/reboot ;;
'-h now' | '-P now' | now) exec /usr/local/sbin/poweroff ;;
esac
echo 'without systemd there are only "shutdown -r now" and "shutdown -h now"' >&2
exit 1
END
chmod 755 /usr/sbin/shutdown

# Docker looks for runc on the PATH, and so finds this first, however it was installed.
cat >/usr/local/sbin/runc <<'END'
#!/bin/sh
# Has Airlock prepare each new container: it gets the sandbox's trust, and stays within the sandbox's limits.
previous= bundle= kept= process= root=
for argument; do
	[ "$previous" = --bundle ] && bundle=$argument
	[ "$previous" = --process ] && process=$argument
	[ "$previous" = --root ] && root=$argument
	[ "$argument" = --keep ] && kept=yes
	previous=$argument
done
PATH=/usr/local/bin:/usr/sbin:/usr/bin
# `docker exec` describes its command in a file, and names the container last.
[ -z "$process" ] || runc ${root:+--root "$root"} state "$argument" | /dev/.airlock-agent prepare-exec "$process"
[ -n "$bundle" ] || exec runc "$@"
/dev/.airlock-agent prepare-container "$bundle" || exit
[ -n "$kept" ] || exec runc "$@"
# BuildKit makes its layer before it deletes a container that it kept, and so before any hook runs.
runc "$@"
status=$?
/dev/.airlock-agent release-container "$bundle" || exit
exit $status
END
chmod 755 /usr/local/sbin/runc
