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
