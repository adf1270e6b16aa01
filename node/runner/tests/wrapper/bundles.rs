//! How the members of a bundle run.
#![allow(clippy::unwrap_used)]

use std::fs::File;
use std::time::Instant;

use intertie_protocol::Ending::{
    Cancelled, Exited, Lost, NotStarted, OutOfMemory, OutputLimit, Signalled, TimedOut,
};
use intertie_protocol::Part::{Outputs, Stderr, Stdout};
use intertie_protocol::{Extra, Hash, Span, SubmitFolder, Warning};
use intertie_runner::order::Order;
use intertie_runner::wrapper::Starter;
use rustix::process::Signal;
use tempfile::NamedTempFile;

use crate::rig::{Ended, Running, bundle, job, terms, wait_until};

macro_rules! named {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test)),*] };
}

pub(crate) const ALL: &[(&str, fn())] = named![
    a_job_that_is_no_bundle_has_plain_files,
    each_member_has_its_own_command_variables_streams_and_ending,
    each_member_finds_fresh_folders_and_sends_back_its_own_outputs,
    what_cannot_be_cleaned_hands_back_the_rest,
    each_member_has_its_own_time_limit_and_warning,
    each_member_has_its_own_usage_and_running_out_of_memory_harms_no_other,
    the_rest_is_handed_back_while_a_long_member_runs,
    only_the_first_member_must_start_by_the_contracts_time,
    a_cancel_ends_the_running_member_and_hands_back_the_rest,
    a_crash_loses_only_the_claimed_members,
    a_member_gets_nearly_the_whole_output_limit,
    a_member_that_passes_its_disk_limit_harms_no_other,
    faulty_inputs_fail_every_member_and_a_fault_of_the_site_starts_none,
];

fn run(order: &Order) -> Ended {
    Running::start(order).finish()
}

fn archive(name: &str, content: &str) -> NamedTempFile {
    let (mut archive, mut header) =
        (tar::Builder::new(NamedTempFile::new().unwrap()), tar::Header::new_gnu());
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    archive.append_data(&mut header, name, content.as_bytes()).unwrap();
    archive.into_inner().unwrap()
}

fn a_job_that_is_no_bundle_has_plain_files() {
    for sandbox in [true, false] {
        let order = Order { outputs: vec!["made".into()], ..job("echo out; : >made; exit 3", sandbox) };
        let Ended { contract, .. } = run(&order);
        assert_eq!((contract.ending, contract.stdout.unwrap().hash), (Exited(3), Hash::of(b"out\n")));
        assert!(contract.outputs.is_some() && contract.started.is_some() && contract.peak_memory > 0);
    }
}

fn each_member_has_its_own_command_variables_streams_and_ending() {
    for starter in [Starter::Daemon, Starter::Slurm] {
        for sandbox in [true, false] {
            let mut order = bundle(&["", "echo $N >/dev/stderr; exit 7", "kill -9 $$", "", ""], sandbox);
            terms(&mut order).members[3].command = Some(vec!["no-such-program".into()]);
            let ended = Running::start_by(starter, &order).finish();
            ended.assert_endings(Exited(0), &[Exited(0), Exited(7), Signalled(9), Exited(127), Exited(0)]);
            assert_eq!([ended.text(0, Stdout), ended.text(4, Stdout)], ["usual 0\n", "usual 4\n"]);
            assert_eq!([ended.text(1, Stdout), ended.text(1, Stderr)], ["", "1\n"]);
            assert!(ended.text(3, Stderr).contains("command not found"));
            assert_eq!((ended.contract.stderr, ended.contract.outputs), (None, None));
            assert_eq!(ended.contract.started, ended.members[0].started);
        }
    }
}

fn each_member_finds_fresh_folders_and_sends_back_its_own_outputs() {
    let inputs = archive("in/put", "as sent\n");
    let places = [None, Some(("/home/ada/a/b", "/home/ada")), Some(("/tmp/x/y", "/home/ada"))];
    for (sandbox, place) in [true, false].into_iter().flat_map(|sandbox| places.map(|place| (sandbox, place)))
    {
        let folders = if sandbox {
            ". $TMPDIR $HOME /dev/shm"
        } else if place.is_some() {
            ". $TMPDIR $HOME"
        } else {
            ". $TMPDIR"
        };
        let script = format!(
            "find {folders} -printf '%p %m\\n' | sort; cat in/put; umask; grep flags /proc/self/fdinfo/1
             if [ $N = 1 ]; then sleep 0.3; cat in/put; else cat in/put; fi
             echo changed >in/put; echo $N >out-$N.txt; (sleep 0.1; echo late) &
             dd oflag=nonblock count=0 status=none
             for f in {folders}; do d=$(mktemp -dp $f .XXXX); mkdir -p $d/e/f; chmod 0 $d/e $d; done; chmod 500 {folders}"
        );
        let mut order = bundle(&[script.as_str(); 3], sandbox);
        (order.inputs, order.outputs) = (Some(inputs.path().into()), vec!["*.txt".into()]);
        order.extras.extend(place.map(|(path, home)| {
            Extra::Folder(SubmitFolder {
                path: path.into(),
                home: Some(home.into()),
                is_named: false,
                umask: 0o77,
            })
        }));
        let ended = run(&order);
        ended.assert_endings(Exited(0), &[Exited(0); 3]);
        assert!(ended.text(0, Stdout).contains("as sent"));
        for member in 0..3 {
            assert_eq!(
                (ended.text(member, Stdout), ended.text(member, Stderr)),
                (ended.text(0, Stdout), "".into())
            );
            let mut outputs = tar::Archive::new(File::open(ended.path(member, Outputs)).unwrap());
            let names =
                outputs.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
            assert_eq!(names.collect::<Vec<_>>(), [format!("out-{member}.txt")]);
        }
    }
}

fn what_cannot_be_cleaned_hands_back_the_rest() {
    let connects = r#"perl -MIO::Socket::INET -e '$l = IO::Socket::INET->new(Listen => 1, LocalAddr => "127.0.0.1");
        $c = IO::Socket::INET->new("127.0.0.1:" . $l->sockport); close $l->accept; close $c'"#;
    for (script, sandbox) in
        [("ipcmk -M 4096", true), (connects, true), ("rmdir $TMPDIR; mkdir $TMPDIR", false)]
    {
        let ended = run(&bundle(&["", script, ""], sandbox));
        ended.assert_endings(Exited(0), &[Exited(0), Exited(0), NotStarted]);
        assert!(ended.members[2].note.contains("could not be made clean"));
    }
}

fn each_member_has_its_own_time_limit_and_warning() {
    let warned = "trap 'exit 5' USR1; sleep 30 & wait";
    let mut order = bundle(&[warned, "trap '' USR1 TERM; sleep 30", warned, ""], true);
    terms(&mut order).limit = Span::seconds(2);
    order.extras.push(Extra::Signal(Warning { signal: 10, before: Span::seconds(1), is_for_script: true }));
    run(&order).assert_endings(Exited(0), &[Exited(5), TimedOut, Exited(5), Exited(0)]);
}

fn each_member_has_its_own_usage_and_running_out_of_memory_harms_no_other() {
    let scripts =
        ["dd if=/dev/zero of=/dev/null bs=40M count=30", "", "perl -e '$x = 1 x 1e8 . $$; sleep 30'", ""];
    let mut order = bundle(&scripts, true);
    order.amount.memory = 64 << 20;
    let ended = run(&order);
    ended.assert_endings(Exited(0), &[Exited(0), Exited(0), OutOfMemory, NotStarted]);
    let [large, small, ..] = &ended.members[..] else { unreachable!() };
    assert!(large.peak_memory >= 40 << 20 && small.peak_memory < 20 << 20, "{large:?} {small:?}");
    assert!(small.cpu_time < large.cpu_time && ended.contract.cpu_time >= large.cpu_time + small.cpu_time);
}

fn the_rest_is_handed_back_while_a_long_member_runs() {
    let mut order = bundle(&["", "until [ -e go ]; do sleep 0.05; done", "", ""], true);
    terms(&mut order).slice = Span::seconds(1);
    let running = Running::start(&order);
    wait_until("the hand-back", || running.handed_back().is_some());
    assert_eq!(running.handed_back(), Some(2));
    File::create(running.folder.scratch().join("work/go")).unwrap();
    running.finish().assert_endings(Exited(0), &[Exited(0), Exited(0), NotStarted, NotStarted]);

    // No slice reaches so far that a member's limit would pass the contract's duration.
    let mut order = bundle(&["", ""], true);
    order.duration = terms(&mut order).limit;
    run(&order).assert_endings(Exited(0), &[Exited(0), NotStarted]);
}

fn only_the_first_member_must_start_by_the_contracts_time() {
    let mut order = bundle(&["sleep 2.1", ""], true);
    order.start_by = order.not_before + Span::seconds(2);
    run(&order).assert_endings(Exited(0), &[Exited(0); 2]);
}

fn a_cancel_ends_the_running_member_and_hands_back_the_rest() {
    for starter in [Starter::Daemon, Starter::Slurm] {
        let running = Running::start_by(starter, &bundle(&["", "echo here; sleep 60", ""], true));
        running.wait_for_output_of(1);
        match starter {
            Starter::Daemon => running.cancel(),
            _ => running.signal(Signal::TERM),
        }
        running.finish().assert_endings(Cancelled, &[Exited(0), Cancelled, NotStarted]);
    }
}

fn a_crash_loses_only_the_claimed_members() {
    // HTCondor's journal is a stream, so there all members are claimed at once.
    for (starter, unclaimed) in [(Starter::Daemon, NotStarted), (Starter::Condor, Lost)] {
        let running =
            Running::start_by(starter, &bundle(&["sleep 0.6", "echo here; sleep 60", "", ""], true));
        running.wait_for_output_of(1);
        running.signal(Signal::KILL);
        let ended = running.finish();
        ended.assert_endings(Lost, &[Exited(0), Lost, unclaimed, unclaimed]);
        assert_eq!(ended.text(1, Stdout), "here\n");
    }
}

fn a_member_gets_nearly_the_whole_output_limit() {
    let with = |script| run(&Order { output_limit: 1 << 20, ..bundle(&["", script, ""], true) });
    let fits = with("dd if=/dev/zero bs=10 count=100000 status=none");
    fits.assert_endings(Exited(0), &[Exited(0), Exited(0), NotStarted]);
    assert_eq!(fits.members[1].stdout.unwrap().size, 1_000_000);
    let floods = with("yes >&2 & yes");
    floods.assert_endings(Exited(0), &[Exited(0), OutputLimit, NotStarted]);
    assert!(floods.contract.stdout.unwrap().size <= 1 << 20);
}

fn a_member_that_passes_its_disk_limit_harms_no_other() {
    let fills = |size| format!("head -c {size} /dev/zero >file");
    let mut order = bundle(&[&fills("900K"), &fills("900K"), &fills("3M"), ""], true);
    order.disk.booked = Some(1 << 20);
    run(&order).assert_endings(Exited(0), &[Exited(0), Exited(0), OutputLimit, NotStarted]);
}

fn faulty_inputs_fail_every_member_and_a_fault_of_the_site_starts_none() {
    let inputs = archive("cut", &"x".repeat(2000));
    inputs.as_file().set_len(1000).unwrap();
    let order = Order { inputs: Some(inputs.path().into()), ..bundle(&["", ""], true) };
    run(&order).assert_endings(Exited(0), &[Exited(126); 2]);
    for order in [Order { output_limit: 100, ..order }, bundle(&[], true)] {
        let Ended { contract, .. } = run(&order);
        assert_eq!((contract.ending, contract.stdout), (NotStarted, None));
    }
}

/// Prints how many members of `/bin/true` two bundles run in a second, side by side.
pub(crate) fn speed() {
    for sandbox in [true, false] {
        let order = Order { command: vec!["/bin/true".into()], ..bundle(&[""; 2500], sandbox) };
        let (begun, both) = (Instant::now(), [Running::start(&order), Running::start(&order)]);
        let ended = both.map(Running::finish);
        let rate = 5000.0 / begun.elapsed().as_secs_f64();
        ended.iter().for_each(|ended| ended.assert_endings(Exited(0), &[Exited(0); 2500]));
        println!("sandbox {sandbox}: {rate:.0} members a second");
    }
}
