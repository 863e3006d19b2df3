# shellcheck shell=bash
# What the scripts that test steering share, on the host and in guests. A check that fails ends them.
fail() { echo "FAILED at line ${BASH_LINENO[-2]}: $*" >&2 && exit 1; }

# is EXPECTED COMMAND...: the command prints this.
is() {
    local got
    got=$("${@:2}") || true
    [ "$got" = "$1" ] || fail "${*:2} gave '$got', not '$1'"
}

# becomes EXPECTED COMMAND...: it does so before long.
becomes() {
    local - end=$((SECONDS + 30))
    set +x
    until [ "$("${@:2}" 2>/dev/null)" = "$1" ] || [ $SECONDS -gt $end ]; do sleep 0.05; done
    [ $SECONDS -le $end ] || is "$@"
}

# refuses WORDS COMMAND...: the command fails, and says this.
refuses() {
    local said
    if said=$("${@:2}" 2>&1); then fail "${*:2} succeeded"; fi
    [[ $said == *"$1"* ]] || fail "${*:2} said '$said', not '$1'"
}

# The masks of a process's threads in the order of their birth, and the different ones among them.
pins() { for tid in $(tids "$1"); do awk '/^Cpus_allowed_list/ { print $2 }' "/proc/$1/task/$tid/status"; done | xargs; }
masks() { cat /proc/"$1"/task/*/status 2>/dev/null | awk '/^Cpus_allowed_list/ { print $2 }' | sort -uV | xargs; }
tids() { find /proc/"$1"/task -mindepth 1 -maxdepth 1 -printf '%f\n' | sort -n; }
# The CPUs that a crowd's threads say they last ran on.
ran() { cat /proc/"$1"/task/*/comm | sed 's/^on//' | sort -un | xargs; }
classes() { ps -L -o cls= -p "$1" | sort -u | xargs; }
has_class() { classes "$1" | grep -o "$2"; }

# crowd NAME COMMAND...: starts a crowd, and puts its id in the variable NAME.
crowd() {
    rm -f crowd.pid
    "${@:2}" >crowd.pid &
    until [ -s crowd.pid ]; do sleep 0.05; done
    read -r "$1" <crowd.pid
    started+=("${!1}")
}
started=()
end_started() { kill -KILL "${started[@]}" 2>/dev/null || true; }
trap end_started EXIT

# The id of the process that is rank $1 of the program $2, and that of its job.
listed() { ballast mask list | awk -v rank="$1" -v name="$2" -v column="$3" '$3 == rank && $6 == name { print $column }'; }
rank() {
    local end=$((SECONDS + 60))
    until listed "$1" "$2" 1 | grep .; do
        [ $SECONDS -lt $end ] || fail "no rank $1 of $2"
        sleep 0.1
    done
}
job() { listed 0 "$1" 2; }
