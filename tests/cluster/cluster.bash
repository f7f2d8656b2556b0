# What the control plane and the nodes share. All of the cluster's files are in $CLUSTER.

address_of() { echo "10.77.0.1$1"; }

pod_range_of() { echo "10.88.$1.0/24"; }

# Repeats a command until it succeeds. After two minutes, or once a daemon has ended, it gives up and shows the ends of the logs.
await() {
    local deadline=$((SECONDS + 120))
    until "$@" &>"$CLUSTER/await.log"; do
        if ((SECONDS > deadline)) || [[ -e $CLUSTER/ended ]]; then
            tail --lines 5 -- "$CLUSTER"/*.log >&2
            echo "gave up waiting for: $*" >&2
            return 1
        fi
        sleep 0.2
    done
}

# Arguments: a name for the files with its log and its process id, and the command.
in_background() {
    {
        "${@:2}" &
        echo $! >"$CLUSTER/$1.pid"
        wait $! || touch -- "$CLUSTER/ended"
    } </dev/null &>"$CLUSTER/$1.log" &
}

make_cgroup() {
    mkdir -- "$1"
    # In version 1, a new cpuset has no CPUs and no memory.
    if [[ -e $1/cgroup.clone_children && -e $1/cpuset.cpus ]]; then
        cat -- "$1/../cpuset.cpus" >"$1/cpuset.cpus"
        cat -- "$1/../cpuset.mems" >"$1/cpuset.mems"
    fi
}

# In version 2, hands all controllers on to a cgroup's children. It must have no process.
delegate() { [[ ! -e $1/cgroup.controllers ]] || sed 's/\S\+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"; }
