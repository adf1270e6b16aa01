//! The stand-ins for `srun` and `scontrol`, and MPI programs under them.

use std::fs;

use crate::harness::{Said, Site};

/// Its argument says what rank 1 does in place of taking part in the sum.
const MPI_PROGRAM: &str = r#"
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(int count, char **words) {
    int rank, size, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (count > 1 && rank == 1 && !strcmp(words[1], "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
    if (count > 1 && rank == 1 && !strcmp(words[1], "die")) _Exit(9);
    int own = rank + 1;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d/%d=%d\n", rank, size, sum);
    return MPI_Finalize();
}"#;

const PMI2_PROGRAM: &str = r#"
#include <assert.h>
#include <slurm/pmi2.h>
#include <stdio.h>
int main(void) {
    int spawned, size, rank, number, length, found, place, places;
    char key[64], own[64], job[64], next[64], map[64], node[64], left[64], right[64];
    assert(!PMI2_Init(&spawned, &size, &rank, &number) && !PMI2_Job_GetId(job, 64));
    sprintf(key, "key%d", rank), sprintf(own, "v;%d", rank);
    assert(!PMI2_KVS_Put(key, own) && !PMI2_KVS_Fence());
    sprintf(key, "key%d", (rank + 1) % size);
    assert(!PMI2_KVS_Get(job, PMI2_ID_NULL, key, next, 64, &length));
    assert(PMI2_KVS_Get(job, PMI2_ID_NULL, "absent", map, 64, &length));
    assert(!PMI2_Info_GetJobAttr("PMI_process_mapping", map, 64, &found) && found);
    if (rank == 2) assert(!PMI2_Info_PutNodeAttr("segment", "shared"));
    assert(!PMI2_Info_GetNodeAttr("segment", node, 64, &found, 1) && found);
    assert(!PMIX_Ring(own, &place, &places, left, right, 64) && place == rank);
    printf("%d/%d %s %s %s %s %s\n", rank, size, next, map, node, left, right);
    return PMI2_Finalize();
}"#;

fn write(site: &Site, directives: &str, body: &str) {
    fs::write(site.home().join("job"), format!("#!/bin/bash\n#SBATCH -t 2 {directives}\n{body}\n")).unwrap();
}

/// Runs a script at a partner, after compiling `source` to `./program` with the given command.
fn run_with(compiler: Option<(&str, &str)>, directives: &str, body: &str) -> Said {
    let (north, _south) = Site::pair("cpus=8");
    write(&north, directives, body);
    let Some((command, source)) = compiler else { return north.say("run --at south job") };
    fs::write(north.home().join("program.c"), source).unwrap();
    north.shell(command);
    north.say("run --at south --input program job")
}

fn run(directives: &str, body: &str) -> Said {
    run_with(None, directives, body)
}

#[track_caller]
fn assert_mentions(said: &Said, phrases: &[&str]) {
    for phrase in phrases {
        assert!(said.stderr.contains(phrase), "no {phrase:?} in {said:?}");
    }
}

#[test]
fn mpi_ranks_find_each_other_with_and_without_a_sandbox() {
    if !crate::has("mpicc.mpich") {
        return;
    }
    let (north, mut south) = Site::pair("cpus=8");
    fs::write(north.home().join("program.c"), MPI_PROGRAM).unwrap();
    north.shell("mpicc.mpich -o program program.c");
    let body = "srun --mpi=pmi2 -n 2 ./program | sort; srun program | sort\n\
        SLURM_MPI_TYPE=none srun -n2 ./program; srun -n2 sh -c './program; true' | sort\n\
        srun -n1 mpiexec.mpich -n 2 ./program | sort";
    write(&north, "-n 3", body);
    let expected = "0/2=3 1/2=3 0/3=6 1/3=6 2/3=6 0/1=1 0/1=1 0/2=3 1/2=3 0/2=3 1/2=3 ";
    // MPICH's transport library writes its remarks on the machine to standard output.
    let sums = || -> String {
        let output = north.say("run --at south --input program job").ok();
        output.lines().map(|line| format!("{line} ")).collect()
    };
    assert_eq!(sums(), expected);
    if south.has_sandbox() {
        south.reconfigure("isolation = \"sandbox\"", "isolation = \"none\"");
        assert_eq!(sums(), expected);
    }
}

#[test]
fn a_rank_that_aborts_dies_or_never_joins_ends_its_step() {
    if !crate::has("mpicc.mpich") {
        return;
    }
    let body = "srun ./program abort >&2; echo $?; srun ./program die >&2; echo $?\n\
        srun sh -c 'test $PMI_RANK = 1 && exit 5; exec ./program' >&2; echo $?";
    let said = run_with(Some(("mpicc.mpich -o program program.c", MPI_PROGRAM)), "-n 2", body);
    assert_mentions(
        &said,
        &["task 1 has aborted", "without finalizing MPI", "other ranks are waiting for it"],
    );
    assert_eq!(said.ok(), "7\n9\n5\n");
}

#[test]
fn slurms_own_pmi2_library_is_served() {
    if !std::path::Path::new("/usr/include/slurm/pmi2.h").exists() {
        return crate::skipped(format_args!("it needs libpmi2-0-dev"));
    }
    let said =
        run_with(Some(("cc -o program program.c -lpmi2", PMI2_PROGRAM)), "-n 3", "srun ./program | sort");
    let line = |rank| {
        let (left, right) = ((rank + 2) % 3, (rank + 1) % 3);
        format!("{rank}/3 v;{right} (vector,(0,1,3)) shared v;{left} v;{right}\n")
    };
    assert_eq!(said.ok(), [0, 1, 2].map(line).concat());
}

#[test]
fn a_pmi_request_that_is_too_large_or_unknown_is_refused() {
    let body = r#"cat >rank <<'END'
ask() { echo "$1" >&$PMI_FD; read -r answer <&$PMI_FD; echo "$answer"; }
ask 'cmd=init pmi_version=1 pmi_subversion=1' >/dev/null
for length in 1024 1025; do ask "cmd=put key=a value=$(printf "%0${length}d" 0)"; done
echo mcmd=spawn >&$PMI_FD; sleep 600
END
srun bash rank; echo $?"#;
    let said = run("-n 1", body);
    assert_mentions(&said, &["\"spawn\", which is not served"]);
    assert_eq!(said.ok(), "cmd=put_result rc=0\ncmd=put_result rc=1\n1\n");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let options = ["--mpi=pmix", "--frobnicate", "--pty", "--container=x", "--nodelist=far", "--gres=fpga"];
    let body = format!(
        "for option in {}; do srun $option echo ran; done; SLURM_MPI_TYPE=pmix_v4 srun echo ran\n\
         srun --mpi=list; srun --cpu-bind=cores --mpi=none sh -c 'echo ${{PMI_FD-no PMI}}'",
        options.join(" ")
    );
    let said = run("-n 1", &body);
    assert_mentions(
        &said,
        &["\"pmix\"", "\"pmix_v4\"", "use --mpi=pmi2", "--frobnicate", "--pty", "--container"],
    );
    assert_mentions(&said, &options[4..]);
    assert_eq!(said.ok(), "MPI plugin types are...\n\tnone\n\tpmi2\nno PMI\n");
}

#[test]
fn options_that_change_what_tasks_get_are_honoured() {
    let cases = [
        ("echo in | srun cat", "in in"),
        ("echo in >file; srun cat <file", "in in"),
        ("echo in | srun -l --input=1 cat", "1: in"),
        (
            "seq 1000000 | srun sh -c 'test $SLURM_PROCID = 1 && exec wc -l >count; until test -s count; do sleep 0.1; done'; cat count",
            "1000000",
        ),
        ("srun --output=1 printenv SLURM_PROCID; srun -n1 -J j -l -o %x echo a; cat j", "1 0: a"),
        ("A=1 B=2 srun -n1 --export=A,C=3 sh -c 'echo $A-$B-$C'", "1--3"),
        ("A=1 srun -n1 --export=NONE sh -c 'echo $A-$SLURM_NTASKS'", "-1"),
        ("SLURM_NTASKS=1 srun echo once; srun -E -n1 printenv SLURM_NTASKS", "once 2"),
        (r"printf '1 echo b%%t\n* echo a%%o\n' >plan; srun --multi-prog plan z | sort", "a0 z b1 z"),
        ("srun -n1 --prolog=echo --epilog=echo printf 'a\\n' | wc -l", "3"),
        (
            "printf '#!/bin/sh\\necho print hello' >greet; chmod +x greet; srun -l -n1 --task-prolog=greet echo a",
            "0: hello 0: a",
        ),
        (
            "printf '#!/bin/sh\\necho export A=$SLURM_PROCID; echo $SLURM_PROCID >>hooks' >hook; chmod +x hook\n\
             srun --task-prolog=hook --task-epilog=hook printenv A | sort; cat hooks",
            "0 1 0 1 0 1",
        ),
        ("srun --time=0:01 sleep 600; echo $?", "143"),
        ("srun --wait=1 sh -c 'test $SLURM_PROCID = 0 || sleep 600'; echo $?", "143"),
        (
            "export CUDA_VISIBLE_DEVICES=4,6; srun -l --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort",
            "0: 4 1: 6",
        ),
        ("srun -O --ntasks-per-gpu=2 printenv CUDA_VISIBLE_DEVICES | sort", "4 4 6 6"),
        (
            "srun -n1 --gres=gpu:1 sh -c 'touch held; sleep 600' & until test -e held; do sleep 0.1; done\n\
             srun -n1 -G1 printenv CUDA_VISIBLE_DEVICES; srun -n2 --immediate true; echo $?",
            "6 1",
        ),
    ];
    let said = run("-n 2", &cases.map(|(script, _)| format!("{script}\necho ===\n")).concat());
    let answers: Vec<_> =
        said.stdout.split_terminator("===\n").map(|text| text.trim().replace('\n', " ")).collect();
    assert_eq!(answers, cases.map(|(_, expected)| expected), "{said:?}");
}

#[test]
fn signals_reach_every_task_and_srun_returns_their_status() {
    let body = r#"cat >task <<'END'
for name in $NAMES; do trap "touch $name.$SLURM_PROCID" $name; done
trap 'sleep 0.3; echo saved; exit 4' TERM
touch ready.$SLURM_PROCID
while :; do sleep 0.05; done
END
export NAMES='USR1 USR2 HUP INT QUIT ALRM CONT URG XCPU'
both() { until test -e $1.0 -a -e $1.1; do sleep 0.05; done; }
srun sh task & both ready; cat /proc/$!/comm
for name in $NAMES; do kill -$name $!; both $name; done
kill -TERM $!; wait $!; echo $?"#;
    assert_eq!(run("-n 2", body).ok(), "srun\nsaved\nsaved\n4\n");
}

#[test]
fn the_tasks_of_a_cancelled_job_get_one_sigterm_and_time_to_save() {
    let (north, _south) = Site::pair("cpus=8");
    let body = r#"trap : TERM
srun sh -c 'trap "got=x\$got" TERM; echo ready; until test $got; do sleep 0.05; done; sleep 1; echo $got; exit 4'
echo $?"#;
    write(&north, "-n 1", body);
    let job = north.submit("--at south job");
    north.await_output(&job);
    north.say(&format!("job cancel {job}")).ok();
    north.say(&format!("job wait {job}"));
    let logs = north.say(&format!("job logs {job}")).ok();
    assert_eq!(logs.lines().filter(|line| *line != "Terminated").collect::<Vec<_>>(), ["ready", "x", "4"]);
}

#[test]
fn scontrol_converts_lists_of_hosts_and_does_nothing_else() {
    let body = "scontrol show hostnames; scontrol show hostname 'n[09-10],m'\n\
        for form in hostlist hostlistsorted; do scontrol show $form b2,b1,a3,a4,a4,a10,a6,c; done\n\
        scontrol show job || scontrol show hostnames 'n[1-' || echo refused";
    let said = run("-n 1", body);
    assert_mentions(&said, &["serves only `show hostnames [LIST]`", "write hosts like"]);
    assert_eq!(
        said.ok(),
        "localhost\nn09\nn10\nm\nb[2,1],a[3-4,4,10,6],c\na[3-4,4,6,10],b[1-2],c\nrefused\n"
    );
}
