//! Metrics, logs, the audit log and accounting exports.

use std::fs;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::harness::{Site, settled, text, until};
use crate::remote::{Remote, token};

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs");

/// Ends with the test, also if that fails.
struct Server(std::process::Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

#[test]
fn the_page_and_the_alerts_name_exactly_the_metrics_that_there_are() {
    let (mut north, south) = Site::pair("cpus=8 --for 30d");
    let remote = Remote::open(&mut north, "");
    north.say("quota set north cpus=6").ok();
    north.say("run --cpus 2 -- true").ok();
    settled(&north, &south);
    until(|| north.list("peers")[0]["round_trip_ms"].is_number());
    let metrics = remote.ask("GET", "/metrics", &token(&north, "--metrics-only")).text().unwrap();
    for line in [
        "intertie_jobs_ended_total{state=\"done\"} 1",
        "intertie_contracts_settled_total{direction=\"borrowed\"} 1",
        "intertie_job_wait_seconds_count 1",
        "intertie_vo_quota_cpus{vo=\"north\"} 6",
        "intertie_pool_cpus{pool=\"main\"} 1",
    ] {
        assert!(metrics.lines().any(|own| own == line), "no {line} in {metrics}");
    }
    let names = |text: &str| {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_').map(str::to_owned);
        words.filter(|word| word.starts_with("intertie_") || word.starts_with("process_")).collect()
    };
    let types: Vec<_> = metrics.lines().filter(|line| line.starts_with("# TYPE")).collect();
    let [page, alerts] = ["guides/monitoring.md", "alerts.yml"]
        .map(|name| fs::read_to_string(format!("{DOCS}/{name}")).unwrap());
    let [real, listed, watched]: [std::collections::BTreeSet<_>; 3] =
        [&types.join(" "), &page, &alerts].map(|text| names(text));
    assert_eq!(real, listed);
    assert!(watched.is_subset(&real), "{watched:?}");
    if crate::has("promtool") {
        fs::write(north.home().join("metrics"), metrics).unwrap();
        north.shell(&format!("promtool check metrics < metrics; promtool check rules {DOCS}/alerts.yml"));
    }
}

#[test]
fn prometheus_scrapes_a_site_as_the_page_says_and_raises_an_alert() {
    if !crate::has("prometheus") {
        return;
    }
    let (mut north, mut south) = Site::pair("cpus=8");
    let (remote, own) = (Remote::open(&mut north, ""), format!("127.0.0.1:{}", crate::cluster::ports(1)));
    fs::write(north.home().join("intertie.token"), token(&north, "--metrics-only")).unwrap();
    let config = crate::manual::examples("guides/monitoring.md", "yaml").concat();
    let config = config.replace("localhost:7443", &remote.url[8..]).replace("/usr/share/intertie", DOCS);
    let config = config.replace("/var/lib/intertie", "site").replace("/etc/prometheus/", "");
    let often = "global: { scrape_interval: 1s, evaluation_interval: 1s }\n";
    fs::write(north.home().join("prometheus.yml"), format!("{often}{config}")).unwrap();
    let mut command = Command::new("prometheus");
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=series",
        "--web.listen-address",
        &own,
    ]);
    let _server = Server(command.current_dir(north.home()).stderr(Stdio::null()).spawn().unwrap());
    let http = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let holds = |query: &str| {
        let answer = http.get(format!("http://{own}/api/v1/query")).query(&[("query", query)]).send();
        answer
            .and_then(|answer| answer.json::<Value>())
            .is_ok_and(|answer| answer["data"]["result"][0].is_object())
    };
    until(|| holds("intertie_partner_connected{partner='south'} == 1"));
    south.end(Signal::TERM);
    until(|| holds("ALERTS{alertname='IntertiePartnerAway', partner='south'}"));
    assert!(holds("up{job='intertie'} == 1"));
}

#[test]
fn both_sites_log_a_job_under_the_same_ids() {
    let (mut north, mut south) = Site::pair("cpus=8");
    for site in [&mut north, &mut south] {
        site.reconfigure("# format = \"text\"", "format = 'JSON'");
    }
    let job = north.json("run --cpus 2 -- sleep 1");
    settled(&north, &south);
    let states = |site: &Site, kind: &str| {
        let lines =
            site.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<Value>>();
        let own = lines.iter().filter(|line| line["job"] == job["id"] && line["contract"] == job["contract"]);
        own.filter(|line| text(&line["message"]).contains(kind))
            .map(|line| text(&line["state"]))
            .collect::<Vec<_>>()
    };
    until(|| states(&south, "contract") == ["granted", "permitted", "ended", "settled"]);
    until(|| states(&north, "job") == ["running", "done"]);

    north.reconfigure("# level = \"info\"", "level = 'warning'");
    let before = north.log();
    north.say("run -- true").ok();
    north.end(Signal::TERM);
    assert!(!north.log()[before.len()..].contains("INFO"));
}

#[test]
fn the_audit_log_says_who_changed_what_and_how() {
    let (mut north, south) = Site::pair("cpus=8");
    for line in ["vo create atlas", "vo site add atlas south", "drain", "resume"] {
        north.say(line).ok();
    }
    let me = text(&north.json("submit -- true")["user"]);
    north.say(&format!("vo manager add atlas {me}@south")).ok();
    until(|| south.say("quota set atlas cpus=3").status == 0);
    south.say("agreement amend north --give cpus=4").ok();
    until(|| north.say("agreement accept south").status == 0);
    north.say("quota set nowhere cpus=1").refused(&[]);
    north.edit_config("# default_time = \"1h\"", "default_time = '2h'");
    kill_process(Pid::from_raw(north.pid() as i32).unwrap(), Signal::HUP).unwrap();
    until(|| north.say("audit").stdout.contains("2h"));
    // The entry is written first. A second reload changes nothing, and returns only when the first is complete.
    north.say("policy reload").ok();
    north.end(Signal::KILL);
    north.shell("printf '{\"time\": \"cut sh' >> site/audit.jsonl");
    north.edit_config("'2h'", "'3h'");
    north.start();

    let line = |deed: &Value| {
        ["who", "via", "action", "subject", "detail"].map(|field| text(&deed[field])).join("|")
    };
    let lines: Vec<_> = north.list("audit").iter().map(line).collect();
    let mut rest = lines.iter();
    for expected in [
        &format!("{me}|socket|agreement.join|south|"),
        &format!("{me}|socket|vo.create|atlas|"),
        &format!("{me}|socket|site.drain|the whole site|"),
        &format!("{me}@south|partner|vo.change|/atlas|set the quota to cpus=3"),
        "south|partner|agreement.propose|south|",
        &format!("{me}|socket|agreement.accept|south|"),
        "north|signal|policy.load|",
    ] {
        assert!(rest.any(|line| line.starts_with(expected)), "no {expected} in its place in {lines:#?}");
    }
    assert!(rest.as_slice()[0].ends_with("jobs.default_time: \"2h\" -> \"3h\""), "{lines:#?}");
    assert!(!lines.concat().contains("nowhere"));
}

#[test]
fn usage_is_exported_with_formulas_as_text_and_each_job_reported_once() {
    let (north, south) = Site::pair("cpus=8 --price 3600");
    assert_eq!(
        north.say("usage --format csv").ok(),
        "period,partner,vo,direction,contracts,cpu_hours,gpu_hours,cost\n"
    );
    for name in ["=1+1", "@SUM(A1),x;-2"] {
        north.say(&format!("run --cpus 2 --name {name} -- sleep 1")).ok();
    }
    north.say("run -- true").ok();
    let contracts = settled(&north, &south);
    let sheet = north.say("usage --jobs --format CSV").ok();
    let rows: Vec<std::collections::BTreeMap<String, String>> =
        csv::Reader::from_reader(sheet.as_bytes()).deserialize().map(Result::unwrap).collect();
    assert_eq!(
        rows.iter().map(|row| row["name"].as_str()).collect::<Vec<_>>(),
        ["'=1+1", "'@SUM(A1),x;'-2", ""]
    );
    assert_eq!(rows[0]["cost"], contracts[0]["receipt"]["cost"].to_string());
    assert_eq!(north.list("usage --jobs --partner south")[0]["name"], "=1+1");
    assert_eq!(north.say("usage --format json").ok(), north.say("usage --json").ok());

    assert_eq!(north.say("usage --format apel").ok().matches("%%\n").count(), 1);
    let message = south.say("usage --format apel --apel-site UK-SOUTH --hepspec 11.5").ok();
    let records: Vec<_> = message
        .strip_prefix("APEL-individual-job-message: v0.3\n")
        .unwrap()
        .split_terminator("%%\n")
        .collect();
    assert_eq!(records.len(), 2);
    let fields: std::collections::BTreeMap<_, _> =
        records[0].lines().map(|line| line.split_once(": ").unwrap()).collect();
    let number = |key| fields[key].parse::<i64>().unwrap();
    assert_eq!(
        [fields["Site"], fields["VO"], fields["Processors"], fields["ServiceLevel"]],
        ["UK-SOUTH", "north", "2", "11.5"]
    );
    assert_eq!(fields["LocalJobId"], contracts[0]["id"]);
    assert!(
        number("WallDuration") >= 1
            && (number("EndTime") - number("StartTime") - number("WallDuration")).abs() <= 1
    );
    assert_eq!(number("CpuDuration"), 0);
    assert!(!south.say("usage --format apel --until 1d").ok().contains("%%"));
}
