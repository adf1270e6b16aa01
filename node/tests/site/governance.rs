//! A VO over several vouching sites: its allowances, its usage, its files, and who keeps it.

use std::fmt::Write;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Said, Site, text, until};

/// Three partners of each other that vouch for the VO atlas. North keeps it, and the tests' user manages it at each.
pub(crate) fn three_homes() -> [Site; 3] {
    let sites = ["north", "south", "east"].map(|name| Site::serving(&format!("{name} --cpus 8")));
    let [north, south, east] = &sites;
    for (one, other) in [(north, south), (north, east), (south, east)] {
        one.lend("cpus=8", other);
    }
    let me = text(&north.json("vo create atlas")["groups"][0]["managers"][0]);
    for (name, site) in [("south", south), ("east", east)] {
        north.say(&format!("vo site add atlas {name}")).ok();
        north.say(&format!("vo manager add atlas {}", me.replace("north", name))).ok();
        until(|| site.say("vo show atlas").stdout.contains(&me.replace("north", name)));
    }
    sites
}

fn allowances(site: &Site, measure: &str) -> Value {
    let all = site.list("quota show atlas")[0]["allowances"].clone();
    all.as_array().unwrap().iter().map(|one| one["allowance"][measure].clone()).collect()
}

#[test]
fn a_job_as_large_as_the_quota_runs_at_any_site_and_only_its_cpus_move() {
    let [north, south, east] = three_homes();
    north.say("quota set atlas cpus=4,gpu-hours=30").ok();
    until(|| allowances(&east, "cpus") == json!([2, 1, 1]));
    let wide = east.submit("--vo atlas --cpus 4 -- echo up; sleep 60");
    east.await_output(&wide);
    assert_eq!(
        [allowances(&east, "cpus"), allowances(&east, "gpu_hours")],
        [json!([0, 0, 4]), json!([10.0, 10.0, 10.0])]
    );
    until(|| south.list("quota show atlas")[0]["used"]["cpus"] == 4);

    let waits = south.submit("--vo atlas --cpus 3 -- true");
    assert_eq!(south.list(&format!("explain {waits}"))[0]["rule"], "quota.allowance");
    east.say(&format!("job cancel {wide}")).ok();
    assert_eq!(south.json(&format!("job wait {waits}"))["state"], "done");
    until(|| allowances(&north, "cpus") == json!([2, 1, 1]));
    let booked = crate::reservations::reserve(&east, "--vo atlas --cpus 4 --time 10m");
    east.say(&format!("reservation cancel {booked}")).ok();

    east.say("quota floor atlas cpus=2").refused(&["more than the 4 CPUs"]);
    east.say("quota floor atlas cpus=1").ok();
    east.say("run --vo atlas --cpus 3 -- true").refused(&["keep a floor of 2 CPUs"]);
    let bound = east.say("run --home --vo atlas --cpus 3 -- true");
    assert!(bound.stderr.contains("floor") && !bound.stderr.contains("--portable"), "{}", bound.stderr);
    east.say("run --vo atlas --cpus 2 -- true").ok();
}

#[test]
fn usage_is_summed_over_all_sites_and_names_those_that_are_missing() {
    let [north, south, mut east] = three_homes();
    north.say("vo group add atlas/a").ok();
    until(|| east.say("run --vo atlas/a -- true").status == 0);
    for site in [&north, &north, &south] {
        site.say("run --vo atlas --cpus 2 -- sleep 1").ok();
    }
    let running = south.submit("--vo atlas -- echo up; sleep 60");
    south.await_output(&running);
    for site in [&north, &south] {
        let usage = site.json("vo usage atlas --by group,site");
        let rows = usage["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| json!([row["group"], row["site"], row["jobs"]]));
        assert_eq!(
            rows.collect::<Value>(),
            json!([["/atlas", "north", 2], ["/atlas", "south", 2], ["/atlas/a", "east", 1]])
        );
        let seconds = usage["rows"][0]["cpu_hours"].as_f64().unwrap() * 3600.0;
        assert!(seconds >= 4.0 && usage["missing"] == json!([]), "{usage}");
    }
    let sheet = south.say("vo usage atlas --by user --format csv").ok();
    assert!(sheet.starts_with("user,jobs,cpu_hours,gpu_hours\n") && sheet.contains("@east,1,"), "{sheet}");
    assert_eq!(south.json("vo usage atlas --until 1d")["rows"], json!([]));

    east.end(Signal::TERM);
    until(|| south.json("vo usage atlas")["missing"] == json!(["east"]));
    assert!(north.say("vo usage atlas").stderr.contains("submitted at east"));
    until(|| south.say("quota show atlas").ok().contains("at east is old or lacking"));
    south.say(&format!("job cancel {running}")).ok();
}

#[test]
fn usage_counts_each_task_and_split_job_once_and_includes_a_site_that_has_been_removed() {
    let [north, south, mut east] = three_homes();
    let jobs = |site: &Site| {
        let usage = site.json("vo usage atlas --by site");
        let rows = usage["rows"].as_array().unwrap().iter().map(|row| json!([row["site"], row["jobs"]]));
        json!([rows.collect::<Value>(), usage["missing"]])
    };
    let array = east.submit("--vo atlas --array 1-300 -- true");
    east.say(&format!("job wait {array}")).ok();
    assert!(east.list("usage --jobs").len() < 300, "no tasks were bundled");
    south.lend("cpus=8 --vo atlas", &north);
    until(|| north.say("run --vo atlas --split --cpus 16 --time 1m -- true").status == 0);
    assert_eq!(north.list("usage --jobs").len(), 2);
    let all = json!([[["east", 300], ["north", 1]], []]);
    assert_eq!(jobs(&south), all);

    north.say("quota set atlas cpus=24").ok();
    north.say("vo site remove atlas east").ok();
    until(|| north.list("quota show atlas")[0]["allowances"].as_array().unwrap().len() == 2);
    assert_eq!([jobs(&north), jobs(&south)], [all.clone(), all]);
    east.end(Signal::TERM);
    north.say("vo handover atlas south").ok();
    until(|| [&north, &south].map(jobs).iter().all(|sums| *sums == json!([[["north", 1]], ["east"]])));
    assert_eq!(south.json("vo usage atlas --since 2999")["missing"], json!([]));
}

#[test]
fn usage_counts_the_tasks_of_a_running_bundle_and_warns_of_one_that_only_a_partner_remembers() {
    let [mut north, south] = ["north", "south"].map(|name| Site::serving(&format!("{name} --cpus 2")));
    south.lend("cpus=2", &north);
    let array = north.submit("--at south --array 1-300 -- test $SLURM_ARRAY_TASK_ID != 200 || sleep 600");
    until(|| north.json("vo usage north")["rows"][0]["jobs"] == 300);
    north.say(&format!("job cancel {array}")).ok();
    north.say(&format!("job wait {array}"));
    assert_eq!(north.json("vo usage north")["missing"], json!([]));

    north.end(Signal::KILL);
    north.shell("mv site gone; mkdir site; mv gone/keys site");
    north.say("init north --cpus 2 --isolation none --listen 127.0.0.1:0").ok();
    north.say(&format!("restore --from-partners --call {}", south.address())).ok();
    north.start();
    until(|| north.json("vo usage north")["missing"] == json!(["north"]));
}

#[test]
fn a_large_vo_is_applied_from_a_file_in_one_version_and_a_second_apply_changes_nothing() {
    let [north, south, _east] = three_homes();
    let mut file = south.say("vo export atlas").ok();
    for group in 0..30 {
        let members = (0..10).map(|one| format!("user{group}x{one}@{}", ["north", "south", "east"][one % 3]));
        let terms = [
            "quota = 'cpus=9'\nfloor = 'cpus=1'",
            "quota = 'cpu-hours=10.5'\nperiod = 'Month'",
            "quota = 'cpus=6'\nmode = 'extensible'\nsplit = { north = 2, east = 1 }",
        ];
        writeln!(
            file,
            "\n[[group]]\npath = '/atlas/g{group}'\n{}\nmembers = {:?}",
            terms[group % 3],
            Vec::from_iter(members)
        )
        .unwrap();
    }
    std::fs::write(south.home().join("atlas.toml"), &file).unwrap();
    let version = north.json("vo show atlas")["version"].as_u64().unwrap();
    let planned = south.json("vo diff atlas.toml");
    assert_eq!(
        (planned["version"].as_u64(), planned["changes"].as_array().unwrap().len()),
        (Some(version), 380)
    );
    let made = south.json("vo apply atlas.toml");
    assert_eq!(made["changes"], planned["changes"]);
    let groups = north.json("vo show atlas")["groups"].as_array().unwrap().clone();
    assert_eq!(
        (groups.len(), groups[1..].iter().map(|one| one["members"].as_array().unwrap().len()).sum()),
        (31, 300)
    );
    assert_eq!(south.json("vo apply atlas.toml")["changes"], json!([]));
    std::fs::write(north.home().join("exported.toml"), south.say("vo export atlas").ok()).unwrap();
    assert_eq!(north.json("vo apply exported.toml")["changes"], json!([]));

    // A file with one mistake changes nothing, and a file without an id or sites makes a VO of its own.
    std::fs::write(
        south.home().join("wrong.toml"),
        file.replace("user7x1@south", "user7x1@west").replace("cpus=9", "cpus=12"),
    )
    .unwrap();
    south.say("vo apply wrong.toml").refused(&["/atlas/g7", "west"]);
    assert_eq!(south.list("quota show atlas/g0")[0]["limit"]["cpus"], 9);
    std::fs::write(south.home().join("deep.toml"), "name = 'cms'\n[[group]]\npath = 'cms/1/2/3/4/5/6/7/8/9'")
        .unwrap();
    south.say("vo apply deep.toml").refused(&["8 deep"]);
    std::fs::write(south.home().join("bare.toml"), "name = 'atlas'\n[[group]]\npath = '/atlas'").unwrap();
    south.say("vo apply bare.toml").refused(&["no manager"]);
    std::fs::write(
        south.home().join("cms.toml"),
        "name = 'cms'\n[[group]]\npath = 'CMS/a/b'\nmembers = ['ada']",
    )
    .unwrap();
    assert_eq!(south.json("vo apply cms.toml")["version"], 2);
    assert_eq!(
        south.json("vo show cms")["groups"][2],
        json!({ "group": "/cms/a/b", "members": ["ada@south"], "managers": [] })
    );
}

#[test]
fn people_are_imported_as_spreadsheets_save_them() {
    let north = Site::serving("north --cpus 1");
    north.say("vo group add north/lab").ok();
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let sheets = [
        b"\xef\xbb\xbfUser,Group\r\nada,lab\r\n,\r\n\r\n".to_vec(),
        b"sep=;\rOur people;;\rName; USERNAME ;group\r\"M\xfcller; Ada\"; ada\xc2\xa0;/North/Lab".to_vec(),
        utf16("\u{feff}login\tsite\tgroup\trole\nada\tnorth\tnorth/lab\tMember\nada\t\tlab\t\n"),
    ];
    for sheet in sheets {
        std::fs::write(north.home().join("people.csv"), sheet).unwrap();
        assert_eq!(
            north.json("vo member import north people.csv")["changes"][0]["change"],
            "add the member ada@north"
        );
        assert_eq!(north.json("vo member import north people.csv")["changes"], json!([]));
        north.say("vo member remove north/lab ada").ok();
    }
    let before = north.json("vo show north");
    for (sheet, words) in [
        ("ada\nbob\n", "heading `user`"),
        ("user,role\r\nada,\r\n\r\nbob,boss\r\n", "line 4"),
        ("user,group\nada,lab\nbob,lap\n", "no group /north/lap"),
    ] {
        std::fs::write(north.home().join("people.csv"), sheet).unwrap();
        north.say("vo member import north people.csv").refused(&[words]);
    }
    let after = north.json("vo show north");
    assert_eq!([&after["version"], &after["groups"]], [&before["version"], &before["groups"]]);
    assert_eq!(after["groups"][1]["members"], json!([]));
}

#[test]
fn changes_that_are_made_at_the_same_time_all_succeed() {
    let sites = three_homes();
    let line = |number: usize| match number % 4 {
        0 => format!("quota set atlas/g{number} cpus=3"),
        _ => format!("vo member add atlas user{number}"),
    };
    let all: Vec<_> =
        (0..16).map(|number| sites[number % 3].command(&line(number)).spawn().unwrap()).collect();
    all.into_iter().for_each(|child| drop(Said::from(child.wait_with_output().unwrap()).ok()));
    let groups = sites[0].json("vo show atlas")["groups"].clone();
    assert_eq!([groups.as_array().unwrap().len(), groups[0]["members"].as_array().unwrap().len()], [5, 13]);
}

#[test]
fn a_monthly_budget_shows_its_renewal_and_warns_before_it_runs_out() {
    let north = Site::serving("north --cpus 2");
    let quota = north.list("quota set north cpu-hours=10 --period month").remove(0);
    let next = jiff::Timestamp::now().in_tz("UTC").unwrap().date().last_of_month().tomorrow().unwrap();
    assert!(
        text(&quota["renews"]).starts_with(&format!("{next}T00:00:00")) && quota["warning"].is_null(),
        "{quota}"
    );
    assert_eq!(north.list("quota set north cpus=2")[0]["monthly"], true);
    let job = north.submit("--cpus 2 --time 4h -- echo up; sleep 60");
    north.await_output(&job);
    for line in ["status", "quota show"] {
        assert!(north.say(line).ok().contains("2 CPU-hours of 10 CPU-hours are left"), "{line}");
    }
    north.say(&format!("job cancel {job}")).ok();
}

#[test]
fn a_vo_is_handed_over_and_its_founder_can_then_leave() {
    let [mut north, south, east] = three_homes();
    north.say("quota set atlas cpus=6").ok();
    north.say("vo leave atlas").refused(&["vo handover"]);
    assert!(north.say("agreement end east").stderr.contains("keeps the VO atlas"));
    assert!(north.say("status").ok().contains("keeps the VO atlas"));
    assert_eq!(east.json("vo handover atlas south")["keeper"], "south");
    until(|| north.json("vo show atlas")["keeper"] == "south");
    north.say("vo leave atlas").ok();
    north.say("run --vo atlas -- true").refused(&["does not vouch"]);
    until(|| south.json("vo show atlas")["sites"] == json!(["south", "east"]));
    north.reconfigure("", "");
    assert_eq!(north.json("vo show atlas")["has_left"], true);
    north.say("vo rejoin atlas").ok();
    south.say("vo site add atlas north").ok();
    south.say("vo member add atlas *@north").ok();
    until(|| north.say("run --vo atlas -- true").status == 0);
    south.say("vo site remove atlas north").ok();
    until(|| south.list("quota show atlas")[0]["allowances"].as_array().unwrap().len() == 2);
    north.end(Signal::TERM);
    east.say("vo member add atlas carol").ok();
    east.say("run --vo atlas --cpus 6 -- true").ok();
}

#[test]
fn the_heir_takes_over_once_the_keeper_has_surely_stopped_and_the_keeper_then_follows_it() {
    let [mut north, mut south, mut east] = three_homes();
    north.say("quota set atlas cpus=6").ok();
    north.say("vo heir set atlas south --after 20d").refused(&["half of the lease"]);
    north.say("vo heir set atlas south --after 1h").ok();
    north.say("vo member add atlas ada").ok();
    east.say("vo recover atlas").refused(&["not the VO's heir"]);
    until(|| south.say("vo show atlas").ok().contains("ada@north"));
    south.say("vo recover atlas").refused(&["is connected"]);
    south.end(Signal::TERM);
    east.end(Signal::TERM);
    if !crate::clocks::fake(&mut north, "+61m") {
        return;
    }
    north.say("vo member add atlas bob").refused(&["hears from its heir"]);
    north.end(Signal::TERM);
    south.start();
    south.say("vo recover atlas").refused(&["may only be cut off"]);

    east.start();
    assert!([&mut south, &mut east].into_iter().all(|site| crate::clocks::fake(site, "+90m")));
    let recipe = crate::manual::examples("guides/vo-manager.md", "text").concat();
    let (recover, forget) = recipe.split_once('\n').unwrap();
    crate::manual::run(&south, recover);
    until(|| east.json("vo show atlas")["keeper"] == "south");
    east.say("vo member add atlas carol").ok();
    let wide = east.submit("--vo atlas --cpus 6 -- true");
    assert_eq!(east.list(&format!("explain {wide}"))[0]["rule"], "quota.allowance");
    crate::manual::run(&south, forget);
    assert_eq!(east.json(&format!("job wait {wide}"))["state"], "done");

    north.start();
    assert!(crate::clocks::fake(&mut north, "+90m"));
    until(|| north.json("vo show atlas")["keeper"] == "south");
}

#[test]
fn a_managers_request_reaches_a_member_that_is_no_partner_and_binds_nobody() {
    let [mut north, _south, east] = Site::line(["north --cpus 1", "south --cpus 1", "east --cpus 8"], "");
    north.say("vo create atlas").ok();
    until(|| north.say("peers").ok().contains("east"));
    let first = text(&north.json("vo request atlas east cpus=2")["id"]);
    until(|| east.say("status").ok().contains("asks east for cpus=2"));
    assert!(text(&east.json("agreement show north")["give"]["vos"][0]).starts_with("atlas@"));
    east.say("agreement reject north --reason busy").ok();
    until(|| text(&north.json(&format!("agreement show {first}"))["reason"]).contains("busy"));

    north.say("vo request atlas east cpus=4").ok();
    north.reconfigure("", "");
    assert!(north.say("status").ok().contains("for the VO atlas"));
    assert_eq!(north.json("agreement accept east")["state"], "proposed");
    north.say("run --vo atlas --at east -- true").refused(&["no agreement"]);
    until(|| east.json("agreement show north")["is_request"] == false);
    assert_eq!(east.json("agreement accept north")["state"], "active");
    until(|| north.say("run --vo atlas --cpus 4 -- true").status == 0);
    assert_eq!([&north, &east].map(|site| site.json("status")["inbox"].clone()), [json!([]), json!([])]);
}
