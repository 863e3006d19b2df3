# shellcheck shell=bash
# In a guest: adds the unpacked packages in $1, installs the .deb $2, and makes the user ann.
cp -a "$1"/usr "$1"/etc /
for directory in bin sbin lib; do [ ! -d "$1/$directory" ] || cp -a "$1/$directory" /usr; done
chmod u+s /usr/bin/sudo /usr/bin/fusermount*
chmod 666 /dev/fuse
ldconfig
dpkg --install --no-triggers "$2"
useradd --create-home ann
chmod 777 /exchange
