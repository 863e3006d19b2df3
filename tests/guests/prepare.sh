# shellcheck shell=bash
# In a guest: makes the user ann. If the script $3 needs them, it adds the unpacked packages in $1, and
# installs the .deb $2 in the place of the bare binary. Each takes seconds. For an upgrade, it makes
# the next version of that package.
case $3 in slurm*.sh | node.sh)
    cp -a "$1"/usr "$1"/etc /
    for directory in bin sbin lib; do [ ! -d "$1/$directory" ] || cp -a "$1/$directory" /usr; done
    chmod u+s /usr/bin/sudo /usr/bin/fusermount*
    chmod 666 /dev/fuse
    ;;
esac
case $3 in
slurm.sh | systemd.sh | library.sh | upgrade.sh) rm /usr/bin/ballast && dpkg --install --no-triggers "$2" ;;
*) mkdir /etc/ballast ;;
esac
if [ "$3" = upgrade.sh ]; then
    dpkg-deb --raw-extract "$2" /tmp/next
    sed -i 's/^Version: .*/&+next/' /tmp/next/DEBIAN/control
    dpkg-deb -Znone --build /tmp/next /tmp/next.deb
fi
useradd --create-home ann
chmod 777 /exchange
