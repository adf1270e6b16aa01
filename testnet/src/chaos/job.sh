#!/bin/sh
# Every job of a run. All append to one file, whose order of lines is the order of events, with no clock to trust.
dir=$1 name=$2 ticks=$3 exit_code=$4
trace() { echo "$1 $name $INTERTIE_SITE $INTERTIE_CONTRACT $INTERTIE_ATTEMPT $$" >>"$dir/trace"; }

trace start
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
