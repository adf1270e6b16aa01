//! The examples in the manual.

use std::path::Path;
use std::process::Command;

use crate::harness::{Said, Site};

pub(crate) fn examples(page: &str, language: &str) -> Vec<String> {
    let text =
        std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(page)).unwrap();
    let blocks: Vec<_> = text
        .split("```")
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .map(str::to_owned)
        .collect();
    assert!(!blocks.is_empty(), "{page} has no {language}");
    blocks
}

pub(crate) fn run(site: &Site, script: &str) -> String {
    let programs = Path::new(env!("CARGO_BIN_EXE_intertie")).parent().unwrap().display();
    let mut shell = Command::new("timeout");
    shell.args(["300", "sh", "-exc", script]).current_dir(site.home()).env("INTERTIE_DIR", site.dir());
    shell.env("XDG_CACHE_HOME", site.home().join(".cache"));
    Said::from(shell.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap())).output().unwrap())
        .ok()
}

#[test]
fn the_vo_managers_guide_can_be_followed() {
    let [north, south, east] =
        ["north", "south", "east"].map(|name| Site::serving(&format!("{name} --cpus 8")));
    for (one, other) in [(&north, &south), (&north, &east), (&south, &east)] {
        one.lend("cpus=8", other);
    }
    for (name, site) in [("south", &south), ("east", &east)] {
        std::os::unix::fs::symlink(site.dir(), north.home().join(name)).unwrap();
    }
    let said = run(&north, &examples("guides/vo-manager.md", "sh").concat());
    let expected = [
        "the quota of /atlas/analysis allows 7 CPUs",
        "every month; renews",
        "add the member erin@east",
        "add the manager grace@east",
        "has left",
    ];
    assert!(expected.iter().all(|words| said.contains(words)), "{said}");
    let shown = east.json("vo show atlas");
    assert!(shown["keeper"] == "east" && shown.to_string().contains("carol@east"), "{shown}");
}

#[test]
fn the_policy_references_examples_are_put_in_force() {
    let site = Site::serving("north --cpus 8");
    let before = site.json("status")["policy"]["version"].clone();
    site.edit_config("[access]", "");
    site.append_config(&examples("guides/policy.md", "toml").concat());
    let said = run(&site, &examples("guides/policy.md", "sh").concat());
    assert!(
        ["vo.atlas.hours", "access.admins", "issuer.https"].iter().all(|key| said.contains(key)),
        "{said}"
    );
    assert_ne!(site.json("status")["policy"]["version"], before);
}

#[test]
fn the_site_admins_guide_can_be_followed() {
    let [north, south, east] =
        ["north", "south", "east"].map(|name| Site::serving(&format!("{name} --cpus 8")));
    south.lend("cpus=8", &east);
    for (name, site) in [("south", &south), ("east", &east)] {
        std::os::unix::fs::symlink(site.dir(), north.home().join(name)).unwrap();
    }
    let said = run(&north, &examples("guides/site-admin.md", "sh").concat());
    assert!(["-> cpus=4,", "Valid", "north ended it"].iter().all(|words| said.contains(words)), "{said}");
    north.append_config(&examples("guides/site-admin.md", "toml").concat());
    assert!(north.say("policy reload").ok().contains("standing.1.give_price"));
}

/// Follows a recipe for admins at a site that lends to south, and checks that it prints these words.
fn follow_as_lender(page: &str, expected: &[&str]) {
    let [north, south] = ["north", "south"].map(|name| Site::serving(&format!("{name} --cpus 8")));
    if north.has_sandbox() {
        north.lend("cpus=8", &south);
        std::os::unix::fs::symlink(south.dir(), north.home().join("south")).unwrap();
        let said = run(&north, &examples(page, "sh").concat());
        assert!(expected.iter().all(|words| said.contains(words)), "{said}");
    }
}

#[test]
fn the_recipe_for_a_first_config_can_be_followed() {
    follow_as_lender("guides/first-config.md", &["access.users", "vo.*.longest", "could not reach the keys"]);
}

#[test]
fn the_recipe_for_lending_a_quarter_can_be_followed() {
    let expected = [
        "site.guest_share",
        "at most 2 CPUs",
        "guests of pool main may hold 2 CPUs",
        "nothing stands in its way",
    ];
    follow_as_lender("guides/lend-a-quarter.md", &expected);
}

#[test]
fn the_recipe_for_stopping_a_guest_can_be_followed() {
    let expected = ["has cancelled it: it overloads our file server", "ban_users", "No banned guest is here"];
    follow_as_lender("guides/stop-a-guest.md", &expected);
}

#[test]
fn the_recipe_for_maintenance_can_be_followed() {
    follow_as_lender(
        "guides/maintenance.md",
        &["PLANNED MAINTENANCE", "Drained: the whole site, for guests"],
    );
}

#[test]
fn the_recipes_for_a_portable_script_and_a_sweep_can_be_followed() {
    let (north, _south) = Site::pair("cpus=8");
    let follow = |name: &str| {
        run(
            &north,
            &format!("mkdir {name}; cd {name}\n{}", examples(&format!("guides/{name}.md"), "sh").concat()),
        )
    };
    if north.has_sandbox() {
        let said = follow("make-a-script-portable");
        let expected = ["2 lines match at north", "the trial has failed", "2 lines match at south"];
        assert!(expected.iter().all(|words| said.contains(words)), "{said}");
        let said = follow("sweep");
        let table = said.split_once("rate,years,value,site\n").unwrap().1;
        assert!(table.contains("5,40,704.00,") && table.contains(",south\n"), "{said}");
    }
}

#[test]
fn the_examples_of_job_files_do_what_the_page_says() {
    let site = Site::serving("north --cpus 8");
    assert!(run(&site, &examples("guides/job-files.md", "sh").concat()).ends_with("step 2\nstep 2\n"));
    std::fs::write(site.home().join("job"), examples("guides/job-files.md", "xml").concat()).unwrap();
    let job = &site.list("submit --parse-only job")[0];
    assert_eq!([&job["cpus"], &job["nodes"], &job["parts"]], [20, 4, 2]);
}

#[test]
fn the_page_on_arrays_and_pipelines_can_be_followed() {
    let (north, _south) = Site::pair("cpus=8");
    let said = run(&north, &examples("guides/arrays.md", "sh").concat());
    assert!(
        ["task 7\n", "5 pear.txt", "the total is 385"].iter().all(|words| said.contains(words)),
        "{said}"
    );
}

#[test]
fn the_page_on_software_and_data_can_be_followed() {
    let site = Site::serving("north --cpus 2");
    if crate::has("python3") && site.has_sandbox() {
        let said = run(
            &site,
            &format!("mkdir project; cd project\n{}", examples("guides/software.md", "sh").concat()),
        );
        assert!(
            ["project/venv\n", "1000 reference/numbers", "kept"].iter().all(|words| said.contains(words)),
            "{said}"
        );
    }
}

#[test]
fn the_page_on_watching_a_job_can_be_followed() {
    let said = run(&Site::serving("north --cpus 1"), &examples("guides/watching.md", "sh").concat());
    assert!(
        ["progress  file  12", "step 1 of 9\n", "done at north\n"].iter().all(|words| said.contains(words)),
        "{said}"
    );
}

#[test]
fn the_pages_on_reservations_and_split_jobs_can_be_followed() {
    let [south, north, east] = Site::line(["south --cpus 8", "north --cpus 4", "east --cpus 8"], "--transit");
    std::os::unix::fs::symlink(east.dir(), north.home().join("east")).unwrap();
    let said = run(&north, &examples("guides/split-jobs.md", "sh").concat());
    assert!(said.contains("part 1 of 2 at south"), "{said}");
    let said = run(&north, &examples("guides/reservations.md", "sh").concat());
    assert!(
        ["It would be booked", "sublet by", "cancelled"].iter().all(|words| said.contains(words)),
        "{said}"
    );
    south.append_config(&examples("guides/profiles.md", "toml").concat());
    assert!(south.say("policy reload").ok().contains("profile.private"));
}

#[test]
fn the_runbooks_examples_can_be_followed() {
    let (north, _south) = Site::pair("cpus=8");
    let said = run(&north, &examples("guides/recovery.md", "sh").concat());
    assert!(["revoked", "current"].iter().all(|words| said.contains(words)), "{said}");
    assert_eq!(north.say("run --cpus 2 -- echo $INTERTIE_SITE").ok(), "south\n");
}

#[test]
fn the_users_guide_and_the_accounting_exports_can_be_followed() {
    let (north, _south) = Site::pair("cpus=8");
    let said = run(
        &north,
        &[examples("guides/user.md", "sh"), examples("guides/accounting.md", "sh")].concat().concat(),
    );
    assert!(said.contains("I ran at south"), "{said}");
    let files = north.shell("cat sorted.txt jobs.csv records");
    assert!(
        ["apple\npear", ",sorting,", "Site: UKI-NORTH"].iter().all(|words| files.contains(words)),
        "{files}"
    );
}
