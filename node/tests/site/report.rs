//! The monthly report.

use std::fs;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::clocks::fake;
use crate::dashboard::{drive, has_browser, start};
use crate::harness::{Site, settled, text, until};
use crate::manual::{examples, run};

const HOUR_MS: i64 = 3_600_000;

fn millisecond(time: &Value) -> i64 {
    text(time).parse::<Timestamp>().unwrap().as_millisecond()
}

fn hours(milliseconds: i64) -> f64 {
    milliseconds as f64 / HOUR_MS as f64
}

/// Turns hours back into whole milliseconds, which can be compared exactly.
fn in_ms(hours: &Value) -> i64 {
    (hours.as_f64().unwrap() * HOUR_MS as f64).round() as i64
}

/// Each row's name, with the milliseconds of CPUs lent, CPUs borrowed, GPUs lent and GPUs borrowed.
fn rows(list: &Value) -> Vec<(String, [i64; 4])> {
    let figures = |row: &Value| {
        [("lent", "cpu_hours"), ("borrowed", "cpu_hours"), ("lent", "gpu_hours"), ("borrowed", "gpu_hours")]
            .map(|(way, unit)| in_ms(&row[way][unit]))
    };
    list.as_array().unwrap().iter().map(|row| (text(&row["name"]), figures(row))).collect()
}

fn by_day(report: &Value, field: &str) -> Vec<i64> {
    report["days"].as_array().unwrap().iter().map(|day| in_ms(&day[field])).collect()
}

/// The start, the end and the cost that the receipt gives for the home job or reservation of this size.
fn receipt(site: &Site, kind: &str, cpus: u64) -> (i64, i64, i64) {
    let is_meant = |one: &Value| {
        one["kind"] == kind && one["cpus"] == cpus && one["home"] == site.json("status")["name"]
    };
    let one = site.list("usage --jobs").into_iter().find(is_meant).unwrap();
    (millisecond(&one["started"]), millisecond(&one["ended"]), one["cost"].as_i64().unwrap())
}

/// Restarts the sites with their clocks at this time. It returns `false` if that cannot be done here.
fn set_clocks(sites: [&mut Site; 2], to: i64) -> bool {
    let ahead = format!("+{}", (to - Timestamp::now().as_millisecond()) / 1000);
    sites.into_iter().all(|site| fake(site, &ahead) && site.say("restart --take-clock").status == 0)
}

#[test]
fn hours_and_balances_are_cut_at_the_months_edge_in_the_sites_zone_and_outlast_archiving() {
    let zoned = |flags| {
        let mut site = Site::serving(flags);
        site.reconfigure("time_zone = ", "time_zone = \"Europe/Berlin\" # ");
        site
    };
    let [mut north, mut south] = ["north --cpus 4", "south --cpus 32 --gpus 8"].map(zoned);
    let year = Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).year() + 1;
    let edge = millisecond(&json!(format!("{year}-04-01T00:00+02:00")));
    if !set_clocks([&mut north, &mut south], edge - 6 * HOUR_MS) {
        return;
    }
    north.say("vo create atlas").ok();
    south.lend("cpus=16 --price 10", &north);
    north.lend("cpus=4 --price 10 --vo atlas", &south);
    north.say("run --at south --cpus 7 -- sleep 1").ok();
    settled(&north, &south);
    south.say("ledger statement north --paid 0.01").ok();
    // A job's own clock does not follow the jump below, so reservations are what lasts over the month's edge.
    let reserve = |site: &Site, flags: &str| {
        let id = text(&site.json(&format!("reserve --time 20h {flags}"))["id"]);
        until(|| site.json(&format!("reservation show {id}"))["state"] == "open");
        id
    };
    let reservations =
        ["--at south --cpus 5", "--at south --vo atlas --cpus 3 --gpus 2", "--at north --cpus 2"]
            .map(|flags| reserve(&north, flags));
    start(&north, &format!("--reservation {} --cpus 4 --time 19h", reservations[0]));
    let guest = reserve(&south, "--at north --cpus 1");
    assert!(set_clocks([&mut north, &mut south], edge + 9 * HOUR_MS));
    until(|| north.json("status")["connected"] == 1 && rows(&north.json("report")["vos"]).len() == 3);
    let (while_running, so_far) = (north.json("report --month last"), north.json("report --month"));
    for reservation in &reservations {
        north.say(&format!("reservation cancel {reservation}")).ok();
    }
    south.say(&format!("reservation cancel {guest}")).ok();
    settled(&north, &south);
    settled_ledger(&north, 6);
    south.say("ledger statement north --paid 30").ok();

    let [short, reserved, atlas, home] =
        [("job", 7), ("reservation", 5), ("reservation", 3), ("reservation", 2)]
            .map(|(kind, cpus)| receipt(&north, kind, cpus));
    let guest = receipt(&south, "reservation", 1);
    let expected = |[short, reserved, atlas, guest]: [i64; 4]| {
        let (own, other) = (7 * short + 5 * reserved, 3 * atlas);
        let vos =
            [("north", [0, own, 0, 0]), ("atlas", [0, other, 0, 2 * atlas]), ("south", [guest, 0, 0, 0])];
        let partners = vec![("south".to_owned(), [guest, own + other, 0, 2 * atlas])];
        (partners, Vec::from(vos.map(|(name, figures)| (name.to_owned(), figures))))
    };
    let found = |report: &Value| (rows(&report["partners"]), rows(&report["vos"]));
    let reports = || [north.json(&format!("report --month {year}-03")), north.json("report")];
    let [march, april] = reports();
    assert_eq!(
        found(&march),
        expected([short.1 - short.0, edge - reserved.0, edge - atlas.0, edge - guest.0])
    );
    assert_eq!(found(&april), expected([0, reserved.1 - edge, atlas.1 - edge, guest.1 - edge]));
    // What still ran was counted in full for March, and for April up to the moment of the report.
    let passed = millisecond(&so_far["until"]) - edge;
    assert_eq!((&while_running, found(&so_far)), (&march, expected([0, passed, passed, passed])));
    assert_eq!(by_day(&march, "home_cpu_hours"), [vec![0; 30], vec![2 * (edge - home.0)]].concat());
    assert_eq!(by_day(&april, "guest_cpu_hours"), [vec![guest.1 - edge], vec![0; 29]].concat());
    // The clocks go forward in March.
    assert_eq!(by_day(&march, "available_cpu_hours").iter().sum::<i64>(), 4 * (31 * 24 - 1) * HOUR_MS);
    assert_eq!(by_day(&so_far, "available_cpu_hours")[..2], [4 * passed, 0]);
    let souths = south.json("report --month last");
    assert_eq!(by_day(&souths, "guest_cpu_hours")[30], found(&march).0[0].1[1]);
    let balance = |report: &Value| report["balances"][0]["balance"].as_i64().unwrap();
    assert_eq!([balance(&march), balance(&souths)], [10_000 - short.2, short.2 - 10_000]);
    assert_eq!(balance(&april), 30_010_000 + guest.2 - short.2 - reserved.2 - atlas.2);

    until(|| {
        north.say("store archive --before 0s").ok();
        north.list("contract list").is_empty()
    });
    let [archived_march, archived_april] = reports();
    assert_eq!(archived_march, march);
    assert_eq!((found(&archived_april), balance(&archived_april)), (found(&april), balance(&april)));
    north.say("report --month last --output march.html").ok();
    if has_browser() {
        let borrowed = format!("{:.1} CPU-hours borrowed", hours(found(&march).0[0].1[1])).replace(".0", "");
        let words = [
            "march.html",
            &format!("north: March {year}"),
            "Europe/Berlin",
            &borrowed,
            "Is owed by this site 0.",
        ];
        drive(&north, "report.py", "report", &words.map(String::from));
    }
    fs::rename(north.dir().join("archive"), north.home().join("aside")).unwrap();
    north.say("report --month last").refused(&["archived contracts are not in"]);
}

#[test]
fn a_job_that_passes_through_is_neither_lent_nor_borrowed_and_a_sublet_counts_once() {
    let [north, middle, south] =
        Site::line(["north --cpus 1", "middle --cpus 4", "south --cpus 8"], "--transit");
    until(|| north.say("run --transit --at south --cpus 6 -- sleep 1").status == 0);
    settled_ledger(&middle, 2);
    let (started, ended, _) = receipt(&north, "job", 6);
    let partners = |site: &Site| rows(&site.json("report")["partners"]);
    assert_eq!(partners(&north), [("middle".into(), [0, 6 * (ended - started), 0, 0])]);
    assert_eq!(partners(&south), [("middle".into(), [6 * (ended - started), 0, 0, 0])]);
    assert_eq!(partners(&middle), []);

    let whole = text(&middle.json("reserve --at middle --cpus 4 --time 1h --start now")["id"]);
    let sublease = middle.say(&format!("reservation sublet {whole} --to north --cpus 3")).ok();
    north.say(&format!("reservation accept {sublease}")).ok();
    until(|| !partners(&middle).is_empty());
    middle.say(&format!("reservation cancel {whole}")).ok();
    settled_ledger(&middle, 4);
    let [whole, part] = [(&middle, 4), (&north, 3)].map(|(site, cpus)| receipt(site, "reservation", cpus));
    let (report, lent) = (middle.json("report"), 3 * (part.1 - part.0));
    let total = |field| by_day(&report, field).iter().sum::<i64>();
    assert_eq!(rows(&report["partners"]), [("north".into(), [lent, 0, 0, 0])]);
    assert_eq!([total("home_cpu_hours"), total("guest_cpu_hours")], [4 * (whole.1 - whole.0) - lent, lent]);
}

/// Waits until so many of the site's contracts have run, and all are settled.
fn settled_ledger(site: &Site, count: usize) {
    until(|| {
        site.list("usage --jobs").len() == count
            && site.list("contract list").iter().all(|contract| contract["state"] == "settled")
    });
}

#[test]
fn the_page_on_the_report_can_be_followed_and_waiting_is_saved_against_the_plan_at_home() {
    let (north, _south) = Site::pair("cpus=8");
    let blocker = start(&north, "--at north --time 2h");
    let moved = north.submit("-- true");
    let moved = north.json(&format!("job wait {moved}"));
    north.say("run --cpus 2 -- true").ok();
    let begun = millisecond(&north.json(&format!("job show {blocker}"))["started"]);
    let (planned, report) = (begun + 2 * HOUR_MS, north.json("report"));
    let so_far = millisecond(&report["until"]) - begun;
    assert_eq!(
        by_day(&report, "home_cpu_hours").iter().sum::<i64>(),
        so_far,
        "a job that runs counts up to now"
    );
    north.say(&format!("job cancel {blocker}")).ok();

    run(&north, &examples("guides/report.md", "sh").concat());
    let read = |name| fs::read_to_string(north.home().join(name)).unwrap();
    let waiting = serde_json::from_str::<Value>(&read("so-far.json")).unwrap()["waiting"].clone();
    assert_eq!([&waiting["jobs"], &waiting["unplanned"], &waiting["impossible"]], [1, 0, 1]);
    // The plan leaves some room between two jobs.
    let beyond = waiting["saved_ms"].as_i64().unwrap() - (planned - millisecond(&moved["started"]));
    assert!(beyond.abs() < 60_000, "{waiting}");
    assert_eq!(north.json("report --month last")["waiting"]["jobs"], 0);
    assert!(read("december.html").contains("<h1>north: December 2026</h1>"));
    assert!(read("last-month.html").contains("Nothing was lent or borrowed."));
    fs::write(north.home().join("now.html"), north.say("report").ok()).unwrap();
    if has_browser() {
        let words = [
            "now.html",
            ", so far",
            "hours of waiting",
            "upper estimate",
            "without Intertie, are not counted",
        ];
        drive(&north, "report.py", "report-so-far", &words.map(String::from));
    }
    for wrong in ["2026-13", "2026-1", "1969-12", "soon"] {
        north.say(&format!("report --month {wrong}")).refused(&["is no month"]);
    }
    north.say("report --month 9999-12").refused(&["has not begun"]);
    north.say("report --output nowhere/page.html").refused(&["cannot write nowhere/page.html"]);
}
