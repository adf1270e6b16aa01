//! The habits of `sbatch` users, standard input, holds, begin times and signals.

use serde_json::{Value, json};

use crate::harness::{Site, text, until};

fn shown(site: &Site, job: &str) -> Value {
    site.json(&format!("job show {job}"))
}

#[test]
fn standard_input_reaches_the_job_wherever_it_runs() {
    let (north, _south) = Site::pair("cpus=8");
    for site in ["north", "south"] {
        let run = format!("intertie run --at {site}");
        assert_eq!(north.in_project(&format!("printf 'b\\na\\n' | {run} -- sort")).ok(), "a\nb\n");
        assert_eq!(
            north.in_project(&format!("seq 700000 > in; {run} -- sha256sum < in")).ok(),
            north.in_project("sha256sum < in").ok()
        );
        // The job answers a line before the next is written, and its end does not wait for the end of the input.
        let dialogue = format!(
            "rm -f fifo; mkfifo fifo; exec 3<> fifo; echo one >&3; {run} -- sh -c 'read a; echo $a; read b; echo $b' <&3 | (read a; echo $a two >&3; cat)"
        );
        assert_eq!(north.in_project(&dialogue).ok(), "one two\n");
    }
    assert_eq!(north.in_project("echo kept | (intertie run --no-stdin -- cat; cat)").ok(), "kept\n");
}

#[test]
fn submit_takes_the_habits_of_sbatch() {
    let site = Site::serving("north --cpus 4");
    site.in_project("printf '#!/bin/sh\\n#SBATCH -n 1\\necho $SLURM_NTASKS $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURM_JOB_NAME \"$@\"\\n' > job.sh").ok();
    for way in ["--home", "--portable"] {
        let line = format!(
            "intertie submit {way} -c2 -n 2 -t 10 -J fit --mem=300M -o out-%j --wait job.sh a -n 'b c' >&2; cat out-*"
        );
        assert_eq!(site.in_project(&line).ok(), "2 2 300 fit a -n b c\n");
        let job = site.json(&format!("job show {}", site.in_project("ls out-* | tr -dc 0-9; rm out-*").ok()));
        assert_eq!([&job["cpus"], &job["time_s"], &job["name"]], [&json!(4), &json!(600), &json!("fit")]);
    }
    assert_eq!(site.in_project("intertie submit -W < job.sh >&2; cut -d' ' -f4 slurm-*").ok(), "sbatch\n");
    assert_eq!(site.in_project("intertie submit --wait --wrap 'exit 5'").status, 5);
    assert_eq!(site.in_project("intertie submit").status, 2);
    assert!(site.in_project("intertie submit --output slurm-%j.out job.sh").stderr.contains("is -o"));
    assert!(site.in_project("intertie submit --output my.log job.sh").stderr.contains("prints is -o"));
    assert_eq!(site.in_project("intertie submit --quiet --wait job.sh").ok(), "");
    assert!(site.in_project("intertie submit --verbose --wait job.sh").stderr.contains("is home-bound"));
    let shown =
        site.in_project("intertie job show $(intertie submit --portable job.sh 'a b') | grep command").ok();
    assert!(shown.ends_with("  ./.intertie-script 'a b'\n"), "{shown}");
}

#[test]
fn an_arrays_number_stands_for_all_its_tasks() {
    let site = Site::serving("north --cpus 4");
    for way in ["--home", "--portable"] {
        let submit = format!(
            "intertie submit {way} --parsable --hold -a 2,5,9 --wrap 'test $SLURM_ARRAY_TASK_ID != 9'"
        );
        let array = site.in_project(&submit).ok().trim().to_owned();
        assert_eq!(site.json(&format!("job cancel {array}_5"))["state"], "cancelled");
        site.say(&format!("job release {array}")).ok();
        assert_eq!(site.final_states(&array), ["done", "cancelled", "failed"]);
        site.say(&format!("job show {array}_3")).refused(&["with a task 3"]);
        site.in_project(&format!("test -e slurm-{array}_9.out")).ok();
    }
}

#[test]
fn intertie_lines_take_the_flags_of_submit_and_the_command_line_wins() {
    let site = Site::serving("north --cpus 4");
    let parsed = |lines: &str, flags: &str| {
        site.in_project(&format!("printf '#!/bin/sh\\n{lines}\\ntrue\\n' > job.sh; intertie --json submit --parse-only {flags} job.sh"))
    };
    let read = |lines, flags| {
        let job = serde_json::from_str::<Value>(&parsed(lines, flags).ok()).unwrap()[0].clone();
        json!([job["portable"], job["cpus"], job["name"]])
    };
    assert_eq!(read("#SBATCH -c 3", ""), json!([false, 3, "job.sh"]));
    assert_eq!(
        read("#SBATCH -c 3\\n#INTERTIE --portable --cpus 2 --name \"a b\" # why", ""),
        json!([true, 2, "a b"])
    );
    assert_eq!(read("#INTERTIE --at south --cpus 2", "--home --cpus 1"), json!([false, 1, "job.sh"]));
    parsed("\\n#INTERTIE --portible", "").refused(&["job.sh:3", "--portible"]);
    parsed("#INTERTIE --url https://127.0.0.1", "").refused(&["job.sh:2"]);
}

#[test]
fn flags_override_a_jsdl_file_and_those_that_it_cannot_take_are_refused() {
    let site = Site::new("north --cpus 4");
    site.shell(
        "echo '<JobDefinition xmlns=\"http://schemas.ggf.org/jsdl/2005/11/jsdl\"><JobDescription><Application>\
         <POSIXApplication xmlns=\"http://schemas.ggf.org/jsdl/2005/11/jsdl-posix\"><Executable>nproc</Executable>\
         </POSIXApplication></Application></JobDescription></JobDefinition>' > job",
    );
    let job = &site.list("submit --parse-only --time 5m --mem 1G --nodes 1 --name fit job")[0];
    assert_eq!(json!([job["time_s"], job["memory_bytes"], job["name"]]), json!([300, 1 << 30, "fit"]));
    site.say("submit --parse-only --hold job").refused(&["--hold is for sbatch scripts"]);
}

#[test]
fn what_cannot_be_honoured_is_refused_and_a_missing_interpreter_is_named() {
    let site = Site::serving("north --cpus 1");
    for way in ["--home", "--portable"] {
        let submit = |text: &str| {
            site.in_project(&format!("printf '{text}' > job.sh; WHO=$'Jos\\xe9' intertie run {way} job.sh"))
        };
        submit("#!/bin/sh\\n#SBATCH --memory=8G\\n#SBATCH --cpu-per-task=4\\n")
            .refused(&["\"--memory\"", "did you mean --cpus-per-task"]);
        submit("#!/bin/sh\\n#SBATCH --dependency=afterok:1\\n")
            .refused(&["job 1, which you have not submitted"]);
        assert_eq!(
            submit("#!/bin/sh\\n#SBATCH --export=WHO\\nprintf $WHO | od -An -tx1").ok(),
            " 4a 6f 73 e9\n"
        );
        let said = submit("#!/bin/nosuch\\ntrue\\n");
        assert!(said.status != 0 && said.stderr.contains("names the interpreter /bin/nosuch"), "{said:?}");
        let said = site.in_project(&format!("intertie submit --wait {way} job.sh"));
        assert!(said.status != 0 && said.stderr.contains("names the interpreter /bin/nosuch"), "{said:?}");
    }
}

#[test]
fn a_job_waits_for_its_release_and_for_its_begin_time() {
    let (north, _south) = Site::pair("cpus=8");
    let (held, late) =
        (north.submit("--cpus 2 --hold -- true"), north.submit("--cpus 2 --begin now+3 -- date +%s"));
    let begun = jiff::Timestamp::now().as_second();
    assert!(text(&shown(&north, &late)["reason"]).contains("may not begin before"));
    north.say(&format!("job wait {late}")).ok();
    assert!(north.say(&format!("job logs {late}")).ok().trim().parse::<i64>().unwrap() > begun);
    assert_eq!(
        [&shown(&north, &held)["state"], &shown(&north, &held)["held"]],
        [&json!("waiting"), &json!(true)]
    );

    let blocker = north.submit("--at north -- echo begun; sleep 600");
    north.await_output(&blocker);
    let queued = north.submit("--at north -- true");
    north.say(&format!("job hold {queued}")).ok();
    north.say(&format!("job hold {blocker}")).refused(&["has started"]);
    north.say(&format!("job cancel {blocker}")).ok();
    north.say("run --at north -- true").ok();
    assert!(shown(&north, &queued)["started"].is_null());
    north.say(&format!("job release {held} {queued}")).ok();
    assert_eq!(north.list(&format!("job wait {held} {queued}")).len(), 2);
    assert_eq!(north.say(&format!("job wait {held} {blocker}")).status, 1);
}

#[test]
fn a_job_is_warned_of_its_limit_and_has_time_for_a_checkpoint() {
    let (north, _south) = Site::pair("cpus=8");
    for way in ["--home", "--at south"] {
        let warned = "trap \"echo warned; exit 0\" USR1; sleep 600 & wait";
        assert_eq!(
            north
                .in_project(&format!("intertie run {way} -t 10m --signal B:USR1@598 --wrap '{warned}'"))
                .ok(),
            "warned\n"
        );
    }
    let step =
        "srun sh -c \"trap \\\"echo step warned; exit 0\\\" USR2; sleep 600 & wait\"; echo script goes on";
    assert_eq!(
        north.in_project(&format!("intertie run --at south -t 10m --signal USR2@597 --wrap '{step}'")).ok(),
        "step warned\nscript goes on\n"
    );
    let said = north.in_project("intertie run --at south -t 2s --wrap 'trap \"sleep 8; echo saved > checkpoint; exit\" TERM; sleep 600 & wait' || cat checkpoint");
    assert_eq!(said.ok(), "saved\n");
}

#[test]
fn the_listing_filters_fits_a_terminal_and_shows_a_failures_cause_first() {
    let site = Site::serving("north --cpus 2");
    site.say("run --name good -- true").ok();
    assert_eq!(
        site.say(
            "run --name bad --output absent -- echo starting >&2; echo cannot \
                 open data.txt >&2; echo leaving >&2; exit 2"
        )
        .status,
        2
    );
    let running = site.submit("--name a-very-long-name-for-a-job-that-goes-on-and-on-and-on -- sleep 600");
    until(|| shown(&site, &running)["elapsed_s"].as_u64() >= Some(1));
    let names = |flags: &str| {
        site.list(&format!("jobs {flags}")).iter().map(|job| text(&job["name"])).collect::<Vec<_>>()
    };
    assert_eq!(names("--state done,FAILED"), ["good", "bad"]);
    assert_eq!((names("--name good"), names("--user nobody-at-all")), (vec!["good".to_owned()], vec![]));
    assert!(
        text(&site.list("jobs --state failed")[0]["reason"])
            .starts_with("cannot open data.txt; outputs left out")
    );
    let appended =
        "echo 'error: an older one' > log; intertie submit --wait -o log --open-mode=append --wrap 'exit 5'";
    assert!(site.in_project(appended).stderr.ends_with("it exited with status 5\n"));
    if crate::has("script") {
        let table =
            site.in_project("script -qec 'stty cols 80 rows 24; NO_COLOR=1 intertie jobs' /dev/null").ok();
        assert!(table.lines().all(|line| line.chars().count() <= 80), "{table}");
        assert!(table.contains("ELAPSED") && table.contains("cannot open data.txt"), "{table}");
    }
    site.say(&format!("job cancel {running}")).ok();
}
