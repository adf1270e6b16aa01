#!/bin/sh
# Every job of a run. All append to one file, whose order of lines is the order of events, with no clock to trust.
dir=$1 name=$2 ticks=$3 exit_code=$4 load=$5
trace() { echo "$1 $name $INTERTIE_SITE $INTERTIE_CONTRACT $INTERTIE_ATTEMPT $$" >>"$dir/trace"; }

trace start
case $load in
large) cp large copy || exit 9 ;;
print) yes ;;
write) for file in 1 2 3 4; do yes >$file & done ;;
allocate) while fallocate -l 30M "$((files += 1))"; do :; done ;;
hide) exec 3>hidden && rm hidden && yes >&3 ;;
esac
wait
# A job that is killed writes no end, so it says that it lives. From below zero it never counts down to it.
while [ "$ticks" -ne 0 ] && [ -e "$dir/lifeline" ]; do
    sleep 0.2
    trace alive
    ticks=$((ticks - 1))
done
echo "$name $INTERTIE_CONTRACT"
[ ! -e input ] || cat input
trace end
exit "$exit_code"
