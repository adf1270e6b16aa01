//! `replay`, on logs and scenarios small enough to work out by hand.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{json, testnet};

/// A busy site of 2 CPUs, with two jobs of an hour that each need both, and an idle partner.
struct Case(TempDir);

const SCENARIO: &str =
    "[[site]]\nname = 'busy'\ncpus = 2\nlog = 'busy.swf'\n[[site]]\nname = 'idle'\ncpus = 2\nload = 0\n";

impl Case {
    fn new(more: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let job = |id, group| format!("{id} 0 -1 3600 2 -1 -1 2 3600 -1 1 1 {group} -1 -1 -1 -1 -1\n");
        fs::write(dir.path().join("busy.swf"), job("1", "7") + &job("=2", "<b>")).unwrap();
        fs::write(dir.path().join("case.toml"), format!("{SCENARIO}{more}")).unwrap();
        Self(dir)
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = testnet();
        command.current_dir(&self.0).args(["replay", "case.toml"]).args(flags.split_whitespace());
        command
    }

    fn run(&self, flags: &str) -> Value {
        json(&mut self.command(flags))
    }

    /// Of the second job, in whole seconds.
    fn wait(&self, flags: &str) -> u64 {
        self.run(&format!("--mode federated {flags}"))["p95_wait_s"].as_f64().unwrap() as u64
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn the_modes_are_compared_by_site_and_vo() {
    let report = Case::new("").run("--set site.busy.vos.atlas=[7]");
    let [isolated, federated, central] = [0, 1, 2].map(|mode| &report["runs"][mode]);
    assert_eq!((&isolated["mean_wait_s"], &isolated["mean_bounded_slowdown"]), (&json!(1800.0), &json!(1.5)));
    assert_eq!((&central["mean_wait_s"], &isolated["messages"]), (&json!(0.0), &json!(0)));
    // A proposal, its answer and the permit each take 20 ms.
    assert_eq!((&report["mode"], &federated["p95_wait_s"]), (&json!("federated"), &json!(0.06)));
    assert_eq!(
        [&federated["sites"][0]["cpu_hours_borrowed"], &federated["sites"][1]["cpu_hours_lent"]],
        [2.0; 2]
    );
    assert_eq!([&isolated["vos"][0]["name"], &isolated["vos"][1]["name"]], ["atlas", "busy"]);
}

#[test]
fn short_jobs_move_up_first_unless_the_order_is_that_of_arrival() {
    let case = Case::new("");
    let job = |(id, run, limit)| format!("{id} {id} -1 {run} 2 -1 -1 2 {limit} -1 1 1 1 -1 -1 -1 -1 -1\n");
    let jobs = [(0, 100, 3600), (1, 1000, 1000), (2, 100, 100)];
    fs::write(case.0.path().join("busy.swf"), jobs.map(job).concat()).unwrap();
    let waits = |flags| {
        let report = case.run(&format!("--set movable=0 {flags}"));
        assert_eq!(report["runs"][3]["mode"], "central-shortest");
        [0, 1, 2, 3].map(|mode| report["runs"][mode]["mean_wait_s"].as_f64().unwrap().round() as u64)
    };
    // The two later jobs wait 199 s and 98 s if the short one goes first, and otherwise 99 s and 1,098 s.
    assert_eq!(waits(""), [99, 99, 399, 99]);
    assert_eq!(waits("--set order=arrival"), [399, 399, 399, 99]);
}

#[test]
fn the_longest_waits_and_those_of_the_widest_jobs_are_reported() {
    let case = Case::new("");
    let job = |id: u64| {
        let (submit, cpus) = if id < 19 { (id * 1000, 1) } else { (18_040, 2) };
        format!("{id} {submit} -1 100 {cpus} -1 -1 {cpus} 100 -1 1 1 1 -1 -1 -1 -1 -1\n")
    };
    fs::write(case.0.path().join("busy.swf"), (1..=20).map(job).collect::<String>()).unwrap();
    let report = case.run("--mode central --set movable=0");
    assert_eq!(
        [&report["p95_wait_s"], &report["p99_wait_s"], &report["widest_tenth_wait_s"]],
        [60.0, 160.0, 110.0]
    );
}

#[test]
fn each_key_of_a_scenario_has_its_effect() {
    let case = Case::new("");
    let waits = [
        ("--set network.latency=1s", 3),
        ("--set site.busy.input=1G --set network.bandwidth=16M", 64),
        ("--set network.topology=none", 3600),
        ("--set pool.guests=false", 3600),
        ("--set site.idle.pool.keep=cpus=1", 3600),
        ("--set pool.recall=59m", 3600),
        ("--set pool.recall=59m --set pool.lend=100%", 0),
    ];
    waits.into_iter().for_each(|(flags, wait)| assert_eq!(case.wait(flags), wait, "{flags}"));
    assert_eq!(Case::new("[[link]]\nbetween = ['idle', 'busy']\ngive = 'cpus=1'").wait(""), 3600);
    assert_eq!(Case::new("[[link]]\nbetween = ['idle', 'busy']\ntake = 'cpus=1'").wait(""), 0);
}

#[test]
fn an_opportunistic_pool_costs_its_owner_the_notice_and_its_guest_the_work_so_far() {
    let case = Case::new("");
    fs::write(case.0.path().join("own.swf"), "1 1770 -1 60 2 -1 -1 2 60 -1 1 1 1 -1 -1 -1 -1 -1").unwrap();
    let scenario = SCENARIO.replace("load = 0", "log = 'own.swf'");
    fs::write(case.0.path().join("case.toml"), format!("rerun = true\n{scenario}")).unwrap();
    let host = |flags| {
        let report = case.run(&format!("--mode federated {flags}"));
        ["mean_wait_s", "cpu_hours_wasted"].map(|field| report["sites"][1][field].as_f64().unwrap().round())
    };
    assert_eq!(host(""), [1830.0, 0.0]);
    assert_eq!(host("--set pool.opportunistic=true"), [30.0, 1.0]);
}

#[test]
fn a_job_lost_in_a_power_cut_runs_again_only_with_rerun() {
    let failure = |kind, at| {
        Case::new(&format!("[[failure]]\nsite = 'idle'\nkind = '{kind}'\nat = '{at}'\nfor = '10m'"))
    };
    let unfinished = |case: &Case, flags| case.run(flags)["unfinished"].clone();
    assert_eq!(unfinished(&failure("power", "5m"), ""), 1);
    assert_eq!(unfinished(&failure("power", "5m"), "--set rerun=true"), 0);
    assert_eq!(unfinished(&failure("daemon", "5m"), ""), 0);
    assert!((600..700).contains(&failure("network", "0s").wait("")));
}

#[test]
fn text_from_a_log_stays_text_in_the_csv_and_the_report() {
    let case = Case::new("");
    case.run("--mode isolated --csv jobs.csv --html report.html --set site.busy.vo_per_group=true");
    let last = "isolated,0,,busy,'=2,busy-<b>,2,3600.0,0.0,done,busy,3600.0,7200.0,3600.0";
    assert_eq!(case.read("jobs.csv").lines().nth(2), Some(last));
    let page = case.read("report.html");
    assert!(page.contains("busy-&lt;b&gt;") && page.contains("<svg") && !page.contains("src="));
}

#[test]
fn a_sweep_runs_each_value_and_seed_and_the_same_seed_gives_the_same_bytes() {
    let case = Case::new("for = '2d'");
    let flags =
        "--sweep site.idle.load=0.5,0.9 --seeds 1..3 --mode federated --csv jobs.csv --html report.html";
    let bytes = || (case.run(flags), case.read("jobs.csv"), case.read("report.html"));
    let first = bytes();
    assert_eq!(first, bytes());
    let runs = first.0["runs"].as_array().unwrap();
    let cases: Vec<_> = runs.iter().map(|run| format!("{} {}", run["value"], run["seed"])).collect();
    assert_eq!(cases, ["\"0.5\" 1", "\"0.5\" 2", "\"0.9\" 1", "\"0.9\" 2"]);
    assert_ne!(runs[0]["cpu_hours"], runs[1]["cpu_hours"]);
}

#[test]
fn a_mistake_in_a_scenario_is_named() {
    let cases = [
        ("cpsu = 3", "", "case.toml:9: unknown key `cpsu`"),
        ("[[failure]]\nsite = 'far'\nkind = 'power'\nat = 1\nfor = 1", "", "no [[site]] has that name"),
        ("log = 'absent.swf'", "", "cannot read the log absent.swf"),
        ("", "--set pool.lend=lots", "cannot set pool.lend"),
        ("", "--set order=best", "is not aged, shortest or arrival"),
        ("", "--sweep site.far.cpus=1,2", "one of the sites' names"),
    ];
    for (more, flags, words) in cases {
        let output = Case::new(more).command(flags).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(words), "{said}");
    }
}

/// With made-up workloads of `days`.
fn shipped(name: &str, days: u32, flags: &str) -> Value {
    let path = format!("{}/scenarios/{name}.toml", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(&path).unwrap();
    let mut command = testnet();
    command.args(["replay", &path]).args(flags.split_whitespace());
    for site in text.split("[[site]]\nname = ").skip(1).flat_map(|rest| rest.lines().next()) {
        command.args(["--set", &format!("site.{}.for={days}d", site.trim_matches('"'))]);
    }
    json(&mut command)
}

#[test]
fn federating_shortens_the_wait_in_the_shipped_scenarios() {
    for (name, days) in [("careful-host", 5), ("outages", 10), ("three-sites", 5)] {
        let report = shipped(name, days, "--mode isolated,federated");
        assert!(report["mean_wait_s"].as_f64() < report["runs"][0]["mean_wait_s"].as_f64(), "{name}");
        assert_eq!(report["unfinished"], 0, "{name}");
    }
}

#[test]
fn a_line_with_transit_recovers_most_of_the_meshs_gain() {
    let wait = |flags| shipped("line", 4, flags)["mean_wait_s"].as_f64().unwrap();
    let [alone, mesh, line] =
        ["--mode isolated", "--mode federated --set network.topology=mesh", "--mode federated"].map(wait);
    assert!(alone - line >= 0.8 * (alone - mesh), "{alone} alone, {mesh} in a mesh, {line} in a line");
}

#[test]
fn a_site_that_never_lends_gets_less_of_a_contended_host() {
    let report = shipped("free-rider", 14, "--mode federated --sweep federation.favour_lenders=true,false");
    let borrowed =
        |run: usize, site: usize| report["runs"][run]["sites"][site]["cpu_hours_borrowed"].as_f64();
    let [with, without] = [0, 1].map(|run| borrowed(run, 1).unwrap() / borrowed(run, 2).unwrap());
    assert!(with > without.max(1.0), "the lender gets {with} times as much, and {without} without favours");
}

#[test]
fn a_site_that_swallows_jobs_gets_few() {
    let report = shipped("black-hole", 7, "--mode federated");
    let [swallowed, jobs] =
        [&report["sites"][3]["guests"], &report["jobs"]].map(|count| count.as_u64().unwrap());
    assert!(swallowed > 0 && swallowed * 50 < jobs && report["unfinished"] == 0, "{swallowed} of {jobs}");
}

#[test]
fn two_saturating_vos_get_cpu_hours_by_their_shares() {
    let report = shipped("fair-share", 14, "--mode isolated");
    let [atlas, cms] = [0, 1].map(|vo| report["vos"][vo]["cpu_hours_in_window"].as_f64().unwrap());
    assert!((atlas / cms / 3.0 - 1.0).abs() < 0.05, "{atlas} to {cms}");
}

#[test]
fn a_scenarios_quota_holds_over_all_sites() {
    let case = Case::new("[[vo]]\nname = 'atlas'\nquota = 'cpus=2'");
    let both = "--set site.busy.vos.atlas=[7,'<b>']";
    assert!((3600..3603).contains(&case.wait(both)));
    assert_eq!(case.wait(&format!("{both} --set vo.atlas.quota=cpus=4")), 0);
}

#[test]
fn allowances_follow_shifting_demand_nearly_as_well_as_a_central_quota() {
    let report = shipped("shifting-demand", 7, "--mode federated,central");
    let [moved, central] = [0, 1].map(|run| report["runs"][run]["cpu_hours_in_window"].as_f64().unwrap());
    assert!(moved >= 0.95 * central && report["unfinished"] == 0, "{moved} CPU-hours of {central}");
}

#[test]
fn only_the_movable_jobs_leave_their_home() {
    let borrowed = |movable: &str| {
        let report = shipped("three-sites", 3, &format!("--set movable={movable}"));
        assert_eq!(report["unfinished"], 0);
        [0, 1, 2].map(|run| {
            report["runs"][run]["sites"]
                .as_array()
                .unwrap()
                .iter()
                .map(|site| site["guests"].as_u64().unwrap())
                .sum::<u64>()
        })
    };
    let [none, some, all] = ["0", "30%", "1"].map(borrowed);
    assert_eq!(none, [0; 3]);
    assert!((1..3).all(|mode| some[mode] > 0 && some[mode] < all[mode]), "{some:?} of {all:?}");
}

#[test]
fn a_site_beside_slurm_runs_no_more_than_its_nodes_hold() {
    let case = Case::new("");
    let config = "backend.kind = 'slurm'\npool = [{ name = 'main', hosts = 'n1', cpus = 8, memory = '8G' }]";
    fs::write(case.0.path().join("site.toml"), config).unwrap();
    let job = |id| format!("{id} {} -1 3600 8 -1 -1 8 3600 -1 1 1 1 -1 -1 -1 -1 -1\n", id * 60);
    fs::write(case.0.path().join("busy.swf"), (1..=4).map(job).collect::<String>()).unwrap();
    let scenario = "[[site]]\nname = 'busy'\nconfig = 'site.toml'\nlog = 'busy.swf'\n";
    fs::write(case.0.path().join("case.toml"), scenario).unwrap();
    assert_eq!(case.run("--mode isolated")["mean_wait_s"].as_f64().unwrap().round(), 5310.0);
}

/// Replays this log of sacct's on one CPU, and gives the report or else the error.
fn replay_sacct(log: &str, zone: &str) -> Result<Value, String> {
    let case = Case::new("");
    fs::write(case.0.path().join("sacct.txt"), log).unwrap();
    let mut command = testnet();
    command.current_dir(&case.0).env("TZ", zone);
    let output =
        command.args(["replay", "--json", "--mode=isolated", "--site=a=1:sacct.txt"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    report["error"]["message"].as_str().map_or(Ok(report.clone()), |message| Err(message.into()))
}

#[test]
fn sacct_times_are_local_and_a_log_in_another_form_is_named_for_what_it_is() {
    const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";
    let wait = |log: &str| replay_sacct(log, BERLIN).unwrap()["mean_wait_s"].as_f64().unwrap().round();
    // The clocks go back from 03:00 to 02:00. The second job waits for all of the first, so the mean is half of that.
    let pair = |start, end| {
        let day = "2026-10-25T";
        format!(
            "JobID|Submit|Start|End|NCPUS\n1|{day}01:00:00|{day}{start}|{day}{end}|1\n2|{day}01:00:00|{day}04:00|{day}04:01|1"
        )
    };
    assert_eq!([wait(&pair("02:50", "02:10")), wait(&pair("01:30", "03:30"))], [600.0, 5400.0]);
    let offsets = "JobID|Submit|Elapsed|NCPUS\n1|2026-10-25T02:40:00+0200|00:40:00|1\n2|2026-10-25T02:10:00+0100|10:00|1";
    assert_eq!(wait(offsets), 300.0);

    for (log, zone, words) in [
        (&*pair("01:30", "03:30"), "Europe/Berlim", "names no time zone"),
        (
            "JobID|Submit|Elapsed|NCPUS\n1|2026-03-02T09:00:00|00:10:00|n/a",
            BERLIN,
            "count of CPUs is \"n/a\"",
        ),
        ("JobID,Submit,Elapsed,NCPUS\n1,2026-03-02T09:00:00,00:10:00,1", BERLIN, "another sign than `|`"),
        ("JobID    Submit    Elapsed  NCPUS\n----- ----- ----- -----\n", BERLIN, "fixed width"),
    ] {
        let error = replay_sacct(log, zone).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}
