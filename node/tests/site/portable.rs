//! Portable jobs: what travels with them, and how their results reach the submit folder.

use crate::harness::{Site, until};

/// A site of one CPU, whose jobs of two run at its partner, in a sandbox.
fn pair() -> Option<(Site, Site)> {
    let (north, south) = Site::pair("cpus=8");
    if !south.has_sandbox() {
        crate::skipped(format_args!("this machine has no sandbox"));
        return None;
    }
    Some((north, south))
}

/// Writes `job.sh`, which only the partner can run.
fn script(site: &Site, flags: &str, body: &str) {
    site.in_project("true").ok();
    let text = format!("#!/bin/bash\n#SBATCH --cpus-per-task=2\n#INTERTIE {flags}\n{body}\n");
    std::fs::write(site.home().join("project/job.sh"), text).unwrap();
}

const SUBMIT: &str = "intertie job wait $(intertie submit job.sh) >&2";

#[test]
fn a_script_runs_at_a_partner_in_its_own_folder_and_its_files_arrive() {
    let Some((north, _south)) = pair() else { return };
    let folder = north.home().join("project").display().to_string();
    let body = format!(
        "cd $SLURM_SUBMIT_DIR; sort {folder}/data.txt > out.txt; echo more >> /work/notes.txt; mkdir -p deep/er; echo x > deep/er/x\n\
         echo $INTERTIE_SITE $PWD; echo complaint >&2; ls -A | grep -v intertie | xargs; readlink link dangling; stat -c %.9Y data.txt\n\
         ln -s out.txt new-link; ln -s nowhere new-dangling; touch -d @1700000000.25 out.txt"
    );
    script(&north, "--portable", &body);
    let prepare = "printf 'b\\na\\n' > data.txt; echo one > notes.txt; touch -d @1600000000.123456789 data.txt; ln -s data.txt link; ln -s gone dangling\n\
                   mkdir .git big; touch .env .wanted .git/config big/file a.tmp; printf 'big/\\r\\n*.tmp\\r\\n!.wanted\\r\\n' > .intertieignore";
    let inode = north.in_project(&format!("{prepare}; stat -c %i data.txt; {SUBMIT}")).ok();
    let printed = format!(
        "south {folder}\ncomplaint\n.wanted dangling data.txt deep job.sh link notes.txt out.txt\ndata.txt\ngone\n1600000000.123456789\n"
    );
    assert_eq!(north.in_project("cat slurm-*.out").ok(), printed);
    let look = "cat out.txt notes.txt deep/er/x; readlink new-link new-dangling; stat -c %.2Y out.txt; stat -c %i data.txt";
    assert_eq!(
        north.in_project(look).ok(),
        format!("a\nb\none\nmore\nx\nout.txt\nnowhere\n1700000000.25\n{inode}")
    );
    // The number in the file's name is an id, and a fetch after the delivery changes nothing.
    let again = north.in_project(
        "intertie job fetch $(ls slurm-*.out | tr -dc 0-9) >&2; cat notes.txt; ls -d intertie-* || true",
    );
    assert_eq!(again.ok(), "one\nmore\n");
}

#[test]
fn chdir_may_spell_out_a_folder_within_the_submit_folder() {
    let Some((north, _south)) = pair() else { return };
    let steps = "mkdir run; intertie submit -W --portable -c 2 -D $PWD/run -o log --wrap 'pwd > where; echo said' >&2; cat run/*";
    assert_eq!(north.in_project(steps).ok(), format!("said\n{}/project/run\n", north.home().display()));
    north
        .in_project("intertie submit --portable -D $HOME --wrap true")
        .refused(&["within the submit folder"]);
}

#[test]
fn patterns_select_the_results_and_the_rest_is_listed() {
    let Some((north, _south)) = pair() else { return };
    script(
        &north,
        "--output '*.csv' --output 'plots/**/*.png'",
        "mkdir -p plots/a; touch a.csv b.csv scratch.dat plots/a/x.png",
    );
    let said = north.in_project("job=$(intertie submit job.sh); intertie job wait $job >&2; find . -type f ! -name 'slurm-*' | sort | xargs; intertie job show $job").ok();
    assert!(
        said.starts_with("./a.csv ./b.csv ./job.sh ./plots/a/x.png\n")
            && said.contains("left behind: \"scratch.dat\""),
        "{said}"
    );
}

#[test]
fn an_edit_after_the_submission_is_kept() {
    let Some((north, _south)) = pair() else { return };
    let steps = "echo old > notes.txt; echo old > both.txt\n\
                 job=$(intertie submit --cpus 2 --input . --output . -- sh -c 'echo job > both.txt; echo new > made.txt')\n\
                 echo edited | tee notes.txt > both.txt; intertie job wait $job >&2; intertie job fetch $job >&2\n\
                 cat notes.txt both.txt made.txt intertie-$job/*";
    let said = north.in_project(steps);
    assert!(said.stderr.contains("\"both.txt\" (it has changed here since the submission)"), "{said:?}");
    assert_eq!(said.ok(), "edited\nedited\nnew\njob\n");
}

#[test]
fn tasks_that_write_the_same_file_all_keep_theirs() {
    let Some((north, _south)) = pair() else { return };
    script(&north, "--portable --array=1-3", "echo $SLURM_ARRAY_TASK_ID > results.csv");
    assert_eq!(
        north.in_project(&format!("{SUBMIT}; cat results.csv intertie-*/results.csv | sort | xargs")).ok(),
        "1 2 3\n"
    );
    assert_eq!(north.say("jobs --tasks").ok().matches("set aside in intertie-").count(), 2);
    assert!(north.say("jobs").ok().contains("2 of its tasks have a note"));
    assert_eq!(north.in_project("ls slurm-*_[123].out | wc -l").ok(), "3\n");
}

#[test]
fn what_a_host_returns_changes_nothing_of_the_users() {
    let Some((north, _south)) = pair() else { return };
    let body = "echo bad > .bashrc; mkdir .ssh; echo bad > .ssh/authorized_keys; echo bad >> job.sh; echo bad > unsent.txt\n\
                ln -s ../outside escape; ln -s /etc/passwd absolute; rm door; mkdir door; echo bad > door/precious";
    script(&north, "--portable", body);
    let prepare = "mkdir ../outside; echo mine > ../outside/precious; echo mine | tee .bashrc > unsent.txt; echo unsent.txt > .intertieignore";
    north.in_project(&format!("{prepare}; ln -s ../outside door")).ok();
    let state = "find .. -path ../site -prune -o -path ../log -o -name 'intertie-*' -prune -o -name 'slurm-*' -o ! -type d -printf '%p %l %s %T@\\n' | sort";
    let before = north.in_project(state).ok();
    assert_eq!(north.in_project(&format!("{SUBMIT}; {state}")).ok(), before);
    let aside = north.in_project("cd intertie-*; find . ! -type d | sort | xargs").ok();
    assert_eq!(
        aside,
        "./.bashrc ./.ssh/authorized_keys ./absolute ./door/precious ./escape ./job.sh ./unsent.txt\n"
    );
}

#[test]
fn a_log_is_not_written_through_a_link_that_a_host_could_have_left() {
    let Some((north, _south)) = pair() else { return };
    script(&north, "--portable", "ln -s job.sh log-1; ln -s unsent log-2");
    north.in_project(&format!("echo mine > unsent; echo unsent > .intertieignore; {SUBMIT}")).ok();
    let before = north.in_project("cat job.sh unsent").ok();
    for flags in ["-o log-1 --open-mode=append", "-o log-2 --open-mode=append", "-o log-2"] {
        let said =
            north.in_project(&format!("intertie submit --wait --portable -c 2 {flags} --wrap 'echo host'"));
        assert!(said.stderr.contains("a link leads from its name to another file"), "{said:?}");
    }
    assert_eq!(north.in_project("cat job.sh unsent").ok(), before);
    // No host can leave a link that leads out of the folder, so that one is the user's.
    let own = "echo old > ../far; ln -s ../far log; intertie submit -W --portable -o log --wrap 'echo new' >&2; cat ../far";
    assert_eq!(north.in_project(own).ok(), "new\n");
}

#[test]
fn a_log_that_cannot_have_its_place_is_set_aside_and_the_rest_arrives() {
    let site = Site::serving("north --cpus 1");
    for (round, log) in ["pipe", "file/x.log"].into_iter().enumerate() {
        let steps = format!(
            "mkdir {round}; cd {round}; mkfifo pipe; touch file\n\
             intertie submit -W --portable -o {log} --wrap 'echo printed; echo made > new' >&2; test -p pipe; cat new intertie-*/{log}"
        );
        assert_eq!(site.in_project(&steps).ok(), "made\nprinted\n");
    }
}

#[test]
fn a_fetch_repeats_nothing_and_replaces_nothing_in_another_folder() {
    let site = Site::serving("north --cpus 1");
    let steps = "mkdir ../other; echo mine | tee ../other/r.csv > ../other/named; sleep 0.1\n\
                 job=$(intertie submit -W --portable --output '*.csv' --output named -o o -e e --open-mode=append \
                   --wrap 'echo out; echo err >&2; echo job | tee r.csv > named')\n\
                 intertie job fetch $job >&2; cat o e; cd ../other; intertie job fetch $job >&2; cat r.csv named\n\
                 intertie job fetch $job --to . >&2; cat r.csv named";
    assert_eq!(site.in_project(steps).ok(), "out\nerr\nmine\nmine\nmine\njob\n");
    let steps = "mkdir -p ../other/to; echo mine > ../other/far; echo first > $HOME/grown\n\
                 job=$(intertie submit -W --portable -o ../far -e $HOME/grown --open-mode=append --wrap 'echo out; echo err >&2')\n\
                 for to in . ../other/to ../other/to; do intertie job fetch $job --to $to >&2; done\n\
                 cat ../far ../grown ../other/far ../other/to/{far,grown}";
    assert_eq!(site.in_project(steps).ok(), "out\nfirst\nerr\nmine\nout\nerr\n");
}

#[test]
fn what_a_job_writes_in_its_home_folder_is_not_lost() {
    let Some((north, _south)) = pair() else { return };
    script(&north, "--portable", "mkdir ~/results ~/.cache; echo 42 > ~/results/answer; touch ~/.cache/x");
    // The submit folder lies within the home folder, and then beside it.
    for home in ["..", "../elsewhere"] {
        let steps = format!(
            "mkdir -p {home}; export HOME=$(realpath {home}); {SUBMIT}; test ! -e ~/results; find intertie-* -type f | cut -d/ -f2-; rm -r intertie-*"
        );
        let said = north.in_project(&steps);
        assert!(said.stderr.contains("the job wrote it outside the submit folder"), "{said:?}");
        assert_eq!(said.ok(), "home/results/answer\n");
    }
    let said = north.in_project("intertie submit --wait --output '*.csv' job.sh");
    assert!(said.stderr.contains("left behind: \"~/results/answer\""), "{said:?}");
    let hidden =
        "mkdir -p .old/run; cd .old/run; intertie submit -W --portable -c 2 --wrap 'echo 42 > ../up' >&2";
    assert_eq!(north.in_project(&format!("{hidden}; cat intertie-*/home/project/.old/up")).ok(), "42\n");
}

#[test]
fn a_delivery_does_not_wait_for_ever_for_a_locked_folder() {
    let site = Site::serving("north --cpus 1");
    let steps = "flock -o . intertie submit --wait --portable --wrap 'echo made > new' >&2; cat new";
    assert_eq!(site.in_project(steps).ok(), "made\n");
}

#[test]
fn a_fetch_onto_a_full_disk_leaves_the_old_file() {
    let site = Site::serving("north --cpus 1");
    if site.in_project("unshare -rm true").status != 0 {
        return crate::skipped(format_args!("it needs user and mount namespaces"));
    }
    let steps = "mount -t tmpfs -o size=64k none disk; cd disk; echo old > result\n\
                 ! intertie run --output result -- sh -c \"head -c 200k /dev/urandom > result\"; cat result; ls -A";
    let said = site.in_project(&format!("mkdir disk; unshare -rm bash -c '{steps}'"));
    assert!(said.stderr.contains("No space left") && said.stderr.contains("job fetch"), "{said:?}");
    assert_eq!(said.stdout, "old\nresult\n");
}

#[test]
fn a_folder_that_should_not_travel_is_refused_by_name() {
    let site = Site::serving("north --cpus 1");
    script(&site, "--portable", "true");
    site.in_project("mkdir data; truncate -s 2G data/huge; intertie submit job.sh").refused(&[
        "limit is 1G",
        "data (2.00 GiB",
        ".intertieignore",
    ]);
    site.in_project("rm -r data; cd; intertie submit project/job.sh").refused(&[
        "your home folder",
        "largest entries are",
        "project",
    ]);
    site.in_project("cd /tmp; intertie submit ~/project/job.sh").refused(&["system folder /tmp"]);
    site.in_project("echo '[z-a]' > .intertieignore; intertie submit job.sh").refused(&[".intertieignore:1"]);
    assert_eq!(site.list("jobs").len(), 0);
}

#[test]
fn submit_names_what_a_partner_will_lack() {
    let site = Site::serving("north --cpus 1");
    let submit = |body: &str, flags: &str| {
        script(&site, "--portable", body);
        site.in_project(&format!("mkdir -p ../data ../venv/bin; touch ../data/ref ../venv/bin/activate .env; SAMPLE=7 intertie submit -c 1 {flags} job.sh"))
    };
    submit("module load gcc", "").refused(&["job.sh:4: `module load gcc`", "--input", "--home"]);
    submit("source ~/venv/bin/activate", "").refused(&["job.sh:4: the environment"]);
    submit("conda activate lab", "").refused(&["conda activate"]);
    let outside = site.home().join("data/ref").display().to_string();
    let warned = submit(&format!("cat {outside}\n. ./.env\necho $SAMPLE"), "").stderr;
    for words in
        [&format!("job.sh:4: {outside} lies outside"), "job.sh:5: .env is not sent", "add --env SAMPLE"]
    {
        assert!(warned.contains(words), "no {words:?} in {warned}");
    }
    assert_eq!(
        submit("# module load gcc\n/usr/bin/sort job.sh > /tmp/not-yet-sorted 2>/dev/null; echo $HOME", "")
            .stderr,
        ""
    );
    for flags in ["--unchecked", "--home"] {
        assert_eq!(submit("module load gcc", flags).stderr, "");
    }
    until(|| site.list("jobs").iter().all(|job| job["ended"].is_string()));
}
