# shellcheck shell=bash
# In a guest: one job lends by sched_ext for $1 seconds, while everything around it changes.
. ./sched-ext-checks.sh
start_agent
start_steady
id=$(job steady.openmpi) rounds=0 RANDOM=6
while [ $SECONDS -lt "$1" ]; do
    cpu=$((1 + RANDOM % 7))
    case $((rounds++ % 8)) in
    0) hotplug $cpu ;;
    1) hog $cpu 2 ;;
    2) ballast mask set "$first" $((cpu % 2)) && sleep 2 && ballast mask reset "$first" ;;
    3) ballast lend off "$id" && becomes disabled state && ballast lend on "$id" ;;
    4) ballast run --borrow -- timeout 3 sh -c 'while :; do /bin/true; done' || [ $? = 124 ] ;;
    5) seq 32 | xargs -P 32 -I % nice -n $((cpu * 5 - 16)) timeout 3 sh -c 'while :; do :; done' || [ $? = 123 ] ;;
    6) timeout --signal=KILL $((2 + cpu)) ballast run --lend -- mpirun.mpich -np 2 skew.mpich 9 2000000 90 2 moving || pkill -KILL skew.mpich || true ;;
    7) kill_agent && start_agent ;;
    esac
    becomes "4 4" lenders
    is '' complaints
done
end_steady
is 0 grep -c 'the kernel ejected' agent.log
echo "$rounds changes, $(loads) loads of the scheduler, $(head -1 steady.txt)" >churn.txt
