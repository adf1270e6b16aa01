//! What a site gives away, and to whom, when its admin names little.

use std::process::Command;

use serde_json::json;

use crate::harness::{Said, Site, text, until};

#[test]
fn only_what_is_named_is_lent() {
    let [north, south] =
        ["north", "south"].map(|name| Site::serving(&format!("{name} --cpus 8 --memory 8G --gpus 4")));
    assert_eq!([north.say("invite").status, north.say("agreement propose south --for 1d").status], [2, 2]);
    assert!(north.say("invite --give gpus=1").stderr.contains("lends no CPU"));
    let agreement = south.json(&format!("join {}", north.say("invite --give cpus=1 --take cpus=2").ok()));
    let amounts = |terms: &serde_json::Value| json!([terms["cpus"], terms["memory_bytes"], terms["gpus"]]);
    assert_eq!(
        [amounts(&agreement["take"]), amounts(&agreement["give"])],
        [json!([1, 1 << 30, 0]), json!([2, 2_u64 << 30, 0])]
    );
    south.say("submit --at north --memory 8G -- true").refused(&["1G"]);
    south.say("submit --at north --gpus 1 -- true").refused(&["GPU"]);
    south.say("run --at north -- true").ok();
    assert_eq!(north.json("status")["unlimited"], json!([]));

    let offer = north.json("agreement propose south --take cpus=4,gpus=1");
    assert_eq!(
        [amounts(&offer["give"]), amounts(&offer["take"])],
        [json!([0, 0, 0]), json!([4, 4_u64 << 30, 1])]
    );
    north.lend("cpus=2,memory=unlimited", &south);
    assert!(north.say("status").ok().contains("with south; `intertie agreement amend`"));

    north.append_config("[[standing]]\nsites = ['*']");
    north.say("policy check").refused(&["lends and borrows nothing"]);
}

#[test]
fn an_invitation_can_be_revoked_and_is_of_no_use_to_a_banned_site() {
    let [north, south, east] =
        ["north", "south", "east"].map(|name| Site::serving(&format!("{name} --cpus 2")));
    let [revoked, kept] = [(); 2].map(|()| north.json("invite --give cpus=1 --take cpus=1"));
    assert_eq!(north.list("invitation list").len(), 2);
    north.say(&format!("invitation revoke {}", &text(&revoked["id"])[..8])).ok();
    let open = north.list("invitation list");
    assert_eq!((open.len(), &open[0]["id"], &open[0]["expires"]), (1, &kept["id"], &kept["expires"]));
    south.say(&format!("join {}", text(&revoked["invitation"]))).refused(&["revoked"]);

    east.lend("cpus=2", &north);
    north.say("run --at east -- true").ok();
    north.append_config("[[vo]]\nname = '*'\nban_sites = ['south', 'east']");
    north.say("policy reload").ok();
    south.say(&format!("join {}", text(&kept["invitation"]))).refused(&["has banned the site south"]);
    north.say("submit --at east -- true").refused(&["has banned east"]);
}

#[test]
fn join_asks_on_a_terminal() {
    let [north, south] = ["north", "south"].map(|name| Site::serving(&format!("{name} --cpus 2")));
    let invitation = north.say("invite --take unlimited").ok();
    for (answer, agreements) in [("", 0), ("Y", 1)] {
        let line = format!(
            "echo {answer} | script -qec \"{} join {}\" /dev/null",
            env!("CARGO_BIN_EXE_intertie"),
            invitation.trim()
        );
        let said = Said::from(
            Command::new("sh").args(["-c", &line]).env("INTERTIE_DIR", south.dir()).output().unwrap(),
        );
        assert!(
            said.stdout.contains("unlimited") && said.stdout.contains("Sign this agreement?"),
            "{said:?}"
        );
        assert_eq!(south.list("agreement list").len(), agreements);
    }
}

#[test]
fn a_rule_grants_nothing_to_another_vo_of_the_same_name() {
    let rules = "[[vo]]\nname = '*'\ncap = 'cpus=1'\n[[vo]]\nname = 'atlas'\ncap = 'cpus=4'";
    let mut host = Site::configured("host --cpus 4", rules);
    let homes = ["north", "east"].map(|name| Site::serving(&format!("{name} --cpus 1")));
    for home in &homes {
        home.say("vo create atlas").ok();
        host.say(&format!("join {}", home.say("invite --take cpus=4 --vo atlas").ok())).ok();
    }
    for _ in 0..2 {
        until(|| homes[0].list("explain --vo atlas --cpus 4").iter().any(|one| one["fits"] == "now"));
        homes[0].say("run --vo atlas --cpus 4 -- true").ok();
        homes[1].say("run --vo atlas --at host -- true").ok();
        homes[1].say("submit --vo atlas --cpus 4 -- true").refused(&["site.cap"]);
        host.reconfigure("", "");
    }
}

#[test]
fn a_standing_rule_grants_nothing_to_a_name_that_two_members_have() {
    let [mut north, south, west] =
        ["north", "south", "west"].map(|name| Site::serving(&format!("{name} --cpus 2")));
    let easts = [(); 2].map(|()| Site::serving("east --cpus 2"));
    for (inviter, joiner) in [(&north, &south), (&north, &west), (&south, &easts[0]), (&west, &easts[1])] {
        inviter.lend("cpus=1", joiner);
    }
    until(|| north.list("peers").len() == 4 && easts[1].list("peers").len() == 4);
    north.append_config("[[standing]]\nsites = ['east']\ngive = 'cpus=2'");
    north.say("policy reload").ok();
    easts[1].say("agreement propose north --take cpus=2").ok();
    until(|| north.say("status").ok().contains("east"));
    assert_eq!(north.list("agreement list").iter().filter(|one| one["state"] == "active").count(), 2);

    let id = text(&easts[0].json("status")["id"]);
    north.reconfigure("['east']", &format!("['east@{}']", &id[..8]));
    until(|| easts[0].say("agreement list").ok().contains("north"));
}

#[test]
fn a_vos_people_are_known_only_to_its_own_sites() {
    let [north, east, south] = ["north --cpus 1", "east --cpus 1", "south --cpus 4"].map(Site::serving);
    north.say("vo create atlas").ok();
    north.lend("cpus=1 --vo atlas", &east);
    south.say(&format!("join {}", north.say("invite --take cpus=4 --vo atlas").ok())).ok();
    let me = text(&north.json("submit -- true")["user"]);
    for line in ["site add atlas east", "member add atlas marguerite", &format!("member add atlas {me}@east")]
    {
        north.say(&format!("vo {line}")).ok();
    }
    until(|| east.say("run --vo atlas -- true").status == 0);
    assert!(east.say("vo show atlas").ok().contains("marguerite@north"));
    let job = text(&north.json("run --vo atlas --cpus 4 -- true")["id"]);
    let export = north.say(&format!("contract export {job}")).ok();
    assert!(export.contains(&hex::encode("/atlas")) && !export.contains(&hex::encode("marguerite")));
    assert_eq!(south.json("vo show atlas")["groups"][0]["members"], json!([]));
    north.say("vo member remove atlas marguerite").ok();
}

#[test]
fn an_admin_sees_guests_and_ends_them_with_a_reason() {
    let (north, mut south) = Site::pair("cpus=8");
    let jobs = [(); 2].map(|()| north.submit("--cpus 2 -- echo begun; sleep 600"));
    jobs.iter().for_each(|job| north.await_output(job));
    let reservation = text(&north.json("reserve --cpus 2 --time 1h --start +1d --at south")["id"]);
    until(|| south.list("guests").iter().filter(|guest| guest["state"] == "running").count() == 2);
    let (guests, first) = (south.list("guests"), north.json(&format!("job show {}", jobs[0])));
    let guest = guests.iter().find(|guest| guest["contract"] == first["contract"]).unwrap();
    assert_eq!(
        json!([guest["user"], guest["site"], guest["vo"], guest["cpus"]]),
        json!([first["user"], "north", "north", 2])
    );
    assert_eq!((guests.len(), &guests[2]["state"]), (3, &json!("booked")));
    assert!(south.say("jobs").ok().contains("2 guests run here"));

    south.say(&format!("guest cancel {} --reason overheating", text(&first["contract"]))).ok();
    let ended = north.json(&format!("job wait {}", jobs[0]));
    assert!(text(&ended["reason"]).contains("an admin of south has cancelled it: overheating"), "{ended}");
    south.say("guest cancel 0123456789abcdef").refused(&["guest"]);

    south.append_config("[[vo]]\nname = '*'\nban_sites = ['north']");
    south.reconfigure("", "");
    assert!(south.say("status").ok().contains("guest cancel --banned"));
    south.say("guest cancel --banned").ok();
    assert_eq!(north.json(&format!("job wait {}", jobs[1]))["state"], "failed");
    until(|| {
        south.list("guests").is_empty()
            && north.json(&format!("reservation show {reservation}"))["state"] != "booked"
    });
}

#[test]
fn a_guest_sees_nothing_of_the_hosts_settings() {
    let (north, south) = Site::pair("cpus=8");
    if !south.has_sandbox() {
        return;
    }
    let look = "cat /etc/passwd; id -un; ls -d /opt /etc/shadow /etc/apt /etc/ssl/private /usr/local/etc/* 2>/dev/null; \
                getent hosts localhost >/dev/null && awk 'BEGIN { print 1 + 1 }'";
    assert_eq!(
        north.say(&format!("run --at south -- {look}")).ok(),
        "nobody:x:65534:65534:nobody:/work:/bin/sh\nnobody\n2\n"
    );
}

#[test]
fn beside_slurm_no_guest_runs_as_root_or_leaves_the_sandbox_unasked() {
    let Some(cluster) = crate::cluster::Cluster::slurm(3) else { return };
    let (north, mut south) =
        (Site::serving("north --cpus 1"), cluster.site("south --accounts games,news", ""));
    south.lend("cpus=8", &north);
    north.say("submit --nodes 2 --cpus 2 --at south -- true").refused(&["no sandbox can hold"]);
    let job = north.submit("--at south -- echo begun; sleep 600");
    north.await_output(&job);
    until(|| south.list("guests")[0]["batch_job"].is_string());
    let guest = &south.list("guests")[0];
    assert_eq!(
        cluster.sh(&format!("squeue -h -j {} -o '%u %N'", text(&guest["batch_job"]))),
        format!("nobody {}", text(&guest["hosts"]))
    );
    north.say(&format!("job cancel {job}")).ok();

    south.reconfigure("# several_nodes = \"refuse\"", "several_nodes = \"account\"");
    assert!(south.say("status").ok().contains("outside it on several"));
    south.reconfigure("user = \"nobody\"", "");
    assert!(text(&south.json("status")["pools"][0]["no_guests"]).contains("no guest as root"));
}
