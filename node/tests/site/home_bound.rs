//! Scripts that declare nothing, and all else that a site does with a user's own rights.

use std::fs;

use rustix::process::Signal;

use crate::cluster::Cluster;
use crate::harness::{Site, until};
use crate::people::{Daemon, People, Shared};

/// Makes the folder `$1` with an ordinary script in it, and a shell as a cluster's login gives one.
const PROJECT: &str = r#"
project() {
    mkdir -p "$1"; cd "$1"; printf 'pear\napple\n' > data.txt
    cat > job.sh <<'END'
#!/bin/bash
#SBATCH --account=physics --time=5 --job-name=sorting
module load sorter
cd "$SLURM_SUBMIT_DIR"
"$SORTER" data.txt > out.txt
echo "$(id -un) $(id -Gn) $(umask) $(ulimit -n) $COLOUR $SLURM_JOB_NAME $1"
echo complaint >&2
echo last
END
}
module() { export SORTER=sort; }; export -f module
export COLOUR=green; umask 027; ulimit -Sn 999
"#;
const PRINTED: &str = "ada ada lab 0027 999 green sorting first\ncomplaint\nlast\n";
/// Shows the files of a folder with their owners, modes and contents, whatever the job's number was.
const LISTING: &str =
    "for file in *; do stat -c '%U %G %a %n' $file; cat $file; done | sed 's/slurm-[0-9]*/slurm-ID/'";

#[test]
fn a_script_gives_the_same_files_as_under_sbatch_and_is_accounted_to_its_user() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::accounted(people.prefix(), "ada:chemistry ada:physics") else { return };
    for daemon in [Daemon::Root, Daemon::WithDeputy] {
        let north = people.site(Some(&cluster), daemon);
        let ada = |script: &str| {
            north.sh("ada", &format!("{PROJECT}\nmkdir -p {daemon:?}; cd {daemon:?}\n{script}")).ok()
        };
        let wanted = ada(&format!("project sbatch; sbatch --quiet --wait job.sh first; {LISTING}"));
        assert!(wanted.contains(PRINTED) && wanted.contains("640 out.txt\napple\npear\n"), "{wanted}");
        let got =
            ada(&format!("project ours; intertie job wait $(intertie submit job.sh first) >&2; {LISTING}"));
        assert_eq!(got, wanted, "{daemon:?}");
        // The number in the file's name is Slurm's own, and names the job to both.
        let number = ada("ls ours | tr -dc 0-9");
        assert_eq!(north.site.json(&format!("job show {number}"))["state"], "done");
        assert_eq!(ada(&format!("intertie job logs {number}")), PRINTED);
        until(|| {
            cluster.sh(&format!("sacct -nXP -j {number} -o user,account,state")) == "ada|physics|COMPLETED"
        });

        // A portable job that runs at home is that user's too, and its results are.
        let portable = "project portable; sed -i 's/^module.*/#INTERTIE --portable --env SORTER=sort/' job.sh; \
                        intertie job wait $(intertie submit job.sh) >&2; stat -c %U out.txt slurm-*.out; cat out.txt";
        assert_eq!(ada(portable), "ada\nada\napple\npear\n");
        let last = || cluster.sh("sacct -naXP -o user,account,jobname | tail -1");
        until(|| last().starts_with("ada|physics|intertie-"));
    }
}

#[test]
fn slurm_honours_every_directive_of_a_home_bound_script() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let mut north = people.site(Some(&cluster), Daemon::WithDeputy);
    let show = |north: &Shared, job: &str| north.site.json(&format!("job show {}", job.trim()));

    let failing = north
        .sh("ada", "intertie submit --wrap 'until [ -e go ]; do sleep 0.1; done; echo no luck >&2; exit 3'")
        .ok();
    let after = north
        .sh("ada", &format!("intertie submit --dependency=afterok:{} --wrap 'touch ran'", failing.trim()))
        .ok();
    until(|| show(&north, &failing)["state"] == "running");
    // Neither service is needed while a job runs, and a restart repeats nothing.
    north.site.end(Signal::KILL);
    north.stop_deputy();
    north.start_deputy();
    north.site.start();
    north.sh("ada", "touch go").ok();
    let ended = north.site.json(&format!("job wait {failing}"));
    assert_eq!((&ended["exit_code"], &ended["reason"]), (&3.into(), &"no luck".into()));
    assert!(north.site.json(&format!("job wait {after}"))["started"].is_null());
    assert!(!north.home("ada").join("ran").exists());

    let script = "printf '#!/bin/sh\\n#SBATCH --partition=gpu --array=4,7 -o t%%a.txt --hold\\necho $SLURM_JOB_PARTITION $SLURM_ARRAY_TASK_ID $SLURM_NTASKS\\n' > a.sh";
    let tasks = north.sh("ada", &format!("{script}; intertie submit -n 2 a.sh")).ok().replace('\n', " ");
    until(|| cluster.sh("squeue -rh -o %r") == "JobHeldUser\nJobHeldUser");
    assert_eq!(
        north
            .sh(
                "ada",
                &format!("intertie job release {tasks} >&2; intertie job wait {tasks} >&2; cat t?.txt")
            )
            .ok(),
        "gpu 4 2\ngpu 7 2\n"
    );

    north
        .sh("ada", "printf '#!/bin/sh\\n#SBATCH --memory=8G\\n' | intertie submit")
        .refused(&["unrecognized option", "--memory=8G"]);
    north.sh("ada", "intertie submit -p absent --wrap true").refused(&["nvalid partition"]);
    assert_eq!(north.sh("ada", "printf 'b\\na\\n' | intertie run --wrap sort").ok(), "a\nb\n");
    assert_eq!(
        north.sh("ada", "printf '#!/bin/sh\\n#SBATCH --wait\\nexit 4\\n' | intertie submit").status,
        4
    );
    let said = north.sh("ada", "intertie job wait $(printf '#!/bin/nosuch\\n' | intertie submit)");
    assert!(said.stdout.contains("interpreter /bin/nosuch"), "{said:?}");

    let sleeper = north.sh("ada", "intertie submit --wrap 'sleep 600'").ok();
    until(|| show(&north, &sleeper)["state"] == "running");
    north.sh("ada", &format!("scancel {}", show(&north, &sleeper)["number"])).ok();
    assert_eq!(north.site.json(&format!("job wait {sleeper}"))["state"], "cancelled");
}

#[test]
fn a_job_does_not_outlive_its_supervisor() {
    let Some(people) = People::new() else { return };
    for daemon in [Daemon::Root, Daemon::WithDeputy] {
        let north = people.site(None, daemon);
        let job = north.sh("ada", "intertie submit --wrap 'echo $$ > pid; kill -9 $PPID; sleep 600'").ok();
        assert_eq!(north.site.json(&format!("job wait {job}"))["state"], "lost");
        let state = north.sh("ada", "cut -d' ' -f3 /proc/$(cat pid)/stat").stdout;
        assert!(["", "Z\n"].contains(&state.as_str()), "{state}");
    }
}

#[test]
fn a_site_without_slurm_does_the_equivalent() {
    let Some(people) = People::new() else { return };
    for daemon in [Daemon::Root, Daemon::WithDeputy] {
        let north = people.site(None, daemon);
        let ada = |script: &str| north.sh("ada", &format!("{PROJECT}\nproject {daemon:?}\n{script}"));
        let got = ada(&format!("intertie job wait $(intertie submit job.sh first) >&2; {LISTING}")).ok();
        assert!(
            got.ends_with(&format!("ada ada 640 out.txt\napple\npear\nada ada 640 slurm-ID.out\n{PRINTED}")),
            "{got}"
        );
        let said = ada("intertie run job.sh first");
        assert_eq!(
            (said.stdout.as_str(), said.stderr.lines().last()),
            (&*PRINTED.replace("complaint\n", ""), Some("complaint"))
        );
        assert_eq!(
            ada("printf 'b\\na\\n' | intertie run --home -- sort - data.txt").ok(),
            "a\napple\nb\npear\n"
        );
        // The site's own rights are not the job's, and neither are another user's.
        let key = north.site.dir().join("keys/working.key");
        let script = format!(
            "intertie run --home -- sh -c 'cat {} || ls {}'",
            key.display(),
            north.home("bob").display()
        );
        assert_eq!(ada(&script).stderr.matches("Permission denied").count(), 2);
        let job = ada("intertie submit --wrap 'echo begun; sleep 600'").ok();
        until(|| ada(&format!("intertie job logs {job}")).stdout == "begun\n");
        assert_eq!(north.site.json(&format!("job cancel {job}"))["state"], "cancelled");
    }
}

#[test]
fn a_daemon_without_root_or_deputy_says_so_and_acts_only_for_its_own_user() {
    let Some(people) = People::new() else { return };
    let north = people.site(None, Daemon::Alone);
    north.sh("ada", "intertie submit --wrap true").refused(&[
        "cannot act as you",
        "intertie deputy",
        "#INTERTIE --portable",
    ]);
    assert!(north.site.say("status").ok().contains("home-bound jobs only for tie"));
    assert!(north.sh("tie", "intertie doctor").stdout.contains("WARNING  users"));
    assert_eq!(north.sh("tie", "intertie run --wrap 'id -un'").ok(), "tie\n");
    if north.site.has_sandbox() {
        let said = north.sh("ada", "mkdir p; cd p; job=$(intertie submit --portable --wrap 'echo made > new'); intertie job wait $job >&2; intertie job fetch $job >&2; cat new");
        assert!(said.stdout == "made\n" && said.stderr.contains("cannot write them itself"), "{said:?}");
    }
}

#[test]
fn the_deputy_acts_only_on_a_users_own_proof_and_never_as_root() {
    let Some(people) = People::new() else { return };
    let mut north = people.site(None, Daemon::WithDeputy);
    let proofs = north.site.dir().join("deputy/proofs");
    assert!(
        north.sh("tie", &format!("touch {}/forged", proofs.display())).stderr.contains("Permission denied")
    );
    let as_root = std::process::Command::new(env!("CARGO_BIN_EXE_intertie"))
        .arg("--dir")
        .arg(north.site.dir())
        .args(["submit", "--wrap", "true"])
        .output();
    crate::harness::Said::from(as_root.unwrap()).refused(&["never acts as root"]);

    let job = north.sh("ada", "intertie submit --hold --wrap 'touch ran'").ok();
    for proof in fs::read_dir(&proofs).unwrap() {
        std::os::unix::fs::chown(proof.unwrap().path(), Some(61_002), None).unwrap();
    }
    north.site.say(&format!("job release {job}")).ok();
    until(|| {
        north.site.json(&format!("job show {job}"))["reason"].to_string().contains("no proof that this user")
    });
    assert!(!north.home("ada").join("ran").exists());

    // Results wait for a deputy that is down.
    if north.site.has_sandbox() {
        let job =
            north.sh("ada", "mkdir p; cd p; intertie submit --portable --hold --wrap 'echo made > new'").ok();
        north.stop_deputy();
        north.site.say(&format!("job release {job}")).ok();
        until(|| north.site.log().contains("results wait to be delivered"));
        north.start_deputy();
        assert_eq!(
            north.sh("ada", &format!("intertie job wait {} >&2; cat p/new", job.trim())).ok(),
            "made\n"
        );
    }
}

#[test]
fn a_home_bound_script_never_leaves_and_its_refusal_says_how_it_could() {
    let (north, _south) = Site::pair("cpus=8");
    north.shell("mkdir p; printf '#!/bin/sh\\n#SBATCH -c 2\\n' > job.sh");
    north.say("submit job.sh").refused(&["#INTERTIE --portable", "north"]);
    north.say("submit --home --at south job.sh").refused(&["--home"]);
    let reservation = north.json("reserve --cpus 2 --time 5m --at south")["id"].as_str().unwrap().to_owned();
    north.say(&format!("submit --reservation {reservation} job.sh")).refused(&["nodes are at south"]);
}

#[test]
fn htcondor_runs_a_script_in_its_folder_and_takes_standard_input() {
    let Some(pool) = Cluster::condor() else { return };
    let Some(people) = People::new() else { return };
    // The pool is a personal one, so its jobs and this site both belong to `nobody`.
    let as_nobody =
        "chown nobody .; shift; exec setpriv --reuid=65534 --regid=65534 --clear-groups \"$0\" \"$@\"";
    let program = people.program().display().to_string();
    let prefix =
        [people.prefix(), pool.prefix.clone(), ["sh", "-ec", as_nobody, &program].map(String::from).into()]
            .concat();
    let mut site = Site::behind(prefix, "north --backend htcondor");
    site.start();
    site.shell("echo data > in; printf '#!/bin/sh\\ncp in out; echo $COLOUR $SLURM_JOB_NAME\\n' > job.sh");
    let job =
        String::from_utf8(site.command("submit job.sh").env("COLOUR", "green").output().unwrap().stdout)
            .unwrap();
    site.say(&format!("job wait {job}")).ok();
    assert_eq!(site.shell("cat out slurm-*.out"), "data\ngreen job.sh\n");
    let sorted =
        site.command("run -- tr a-z A-Z").stdin(fs::File::open(site.home().join("in")).unwrap()).output();
    assert_eq!(crate::harness::Said::from(sorted.unwrap()).ok(), "DATA\n");
}
