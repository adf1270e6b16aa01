//! The API over TCP, and site tokens.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use reqwest::blocking::{Client, Response};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Said, Site, arguments, text, until};

pub(crate) struct Remote {
    pub(crate) url: String,
    http: Client,
}

impl Remote {
    /// Has the site listen on TCP, with these further lines in its config.
    pub(crate) fn open(site: &mut Site, lines: &str) -> Self {
        let address = format!("127.0.0.1:{}", crate::cluster::ports(1));
        site.edit_config("[log]", &format!("[log]\n{lines}"));
        site.edit_config("# users = [\"*\"]", "users = ['*', 'nobody']");
        site.reconfigure("[api]", &format!("[api]\nlisten = '{address}'"));
        let trusted = reqwest::Certificate::from_pem(&std::fs::read(site.dir().join("api.pem")).unwrap());
        let http = Client::builder().no_proxy().add_root_certificate(trusted.unwrap());
        Self {
            url: format!("https://{address}"),
            http: http.timeout(Duration::from_secs(90)).build().unwrap(),
        }
    }

    pub(crate) fn ask(&self, method: &str, path: &str, token: &str) -> Response {
        let request = self.http.request(method.parse().unwrap(), format!("{}{path}", self.url));
        if token.is_empty() { request } else { request.bearer_auth(token) }.send().unwrap()
    }

    pub(crate) fn post(&self, path: &str, token: &str, body: &Value) -> Response {
        self.http.post(format!("{}{path}", self.url)).bearer_auth(token).json(body).send().unwrap()
    }

    /// From a folder that has no site.
    fn say(&self, site: &Site, token: &str, line: &str) -> Said {
        let mut command = Command::new(env!("CARGO_BIN_EXE_intertie"));
        command.env_clear().env("HOME", site.home()).current_dir(site.home());
        command
            .env("INTERTIE_URL", &self.url)
            .env("INTERTIE_TOKEN", token)
            .env("INTERTIE_CA_FILE", "site/api.pem");
        command.args(arguments(line)).output().unwrap().into()
    }
}

pub(crate) fn token(site: &Site, flags: &str) -> String {
    site.say(&format!("token create {flags}")).ok().trim().into()
}

#[test]
fn the_command_line_works_over_tls_until_its_token_is_revoked() {
    let (mut north, _south) = Site::pair("cpus=8");
    assert!(!north.dir().join("api.pem").exists());
    let (remote, token) = (Remote::open(&mut north, ""), token(&north, "--name laptop"));
    north.shell("echo pear > fruit");
    let said = remote.say(
        &north,
        &token,
        "run --cpus 2 --input fruit --output copy -- cp fruit copy; echo $INTERTIE_SITE",
    );
    assert_eq!((said.ok(), north.shell("cat copy")), ("south\n".into(), "pear\n".into()));
    for line in
        ["status", "jobs", "policy reload", "backup file", "usage --format csv", "restart", "store check"]
    {
        remote.say(&north, &token, line).ok();
    }
    assert!(remote.say(&north, &token, "dashboard").ok().starts_with(&format!("{}/#sign-in=", remote.url)));
    for line in ["init other", "key list", "doctor", "restore --from-store"] {
        remote.say(&north, &token, line).refused(&["the site's own files"]);
    }
    remote.say(&north, &token, "token create").refused(&["cannot make another"]);
    remote.say(&north, "", "status").refused(&["needs a token"]);
    let mut distrusting = north.command(&format!("--url {} status", remote.url));
    Said::from(distrusting.env("INTERTIE_TOKEN", &token).output().unwrap()).refused(&["--ca-file"]);
    assert_eq!(north.say(&format!("--url {} status", remote.url.replace("https", "http"))).status, 2);

    assert!(!north.shell("cat site/tokens.json site/audit.jsonl log").contains(&token));
    north.say(&format!("token revoke {}", text(&north.list("token list")[0]["id"]))).ok();
    north.end(Signal::KILL);
    remote.say(&north, &token, "store check").refused(&["cannot reach"]);
    north.start();
    remote.say(&north, &token, "status").refused(&["revoked"]);
}

#[test]
fn every_route_needs_a_token_and_its_role_and_fails_in_one_shape() {
    let mut site = Site::serving("north --cpus 1");
    let remote = Remote::open(&mut site, "");
    let [admin, user, monitor, brief] =
        ["", "--user nobody", "--metrics-only", "--for 1s"].map(|flags| token(&site, flags));
    let failure = |method: &str, path: &str, token: &str| {
        let answer = remote.ask(method, path, token);
        (
            answer.status().as_u16(),
            answer
                .json::<Value>()
                .ok()
                .and_then(|body| Some(body.get("error")?["code"].as_str()?.to_owned())),
        )
    };
    let document: Value = remote.ask("GET", "/v1/openapi.json", &user).json().unwrap();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap().iter().filter(|(key, _)| *key != "parameters")
        {
            let (method, path) = (method.to_uppercase(), path.replace(['{', '}'], ""));
            if operation["tags"][0] == "anyone" {
                assert_eq!(remote.ask(&method, &path, "").text().unwrap(), r#"{"ok":true}"#);
                continue;
            }
            for token in ["", "nonsense", &admin[..admin.len() - 1]] {
                assert_eq!(failure(&method, &path, token), (401, Some("token".into())), "{path}");
            }
            assert_eq!(
                failure(&method, &path, &monitor).0,
                if path == "/metrics" { 200 } else { 403 },
                "{path}"
            );
            if operation["tags"][0] == "admins" {
                assert_eq!(failure(&method, &path, &user), (403, Some("forbidden".into())), "{path}");
            }
        }
    }
    for answer in ["accept", "reject", "counter"] {
        let path = format!("/dashboard/agreements/id/{answer}");
        assert_eq!(failure("POST", &path, &user), (403, Some("forbidden".into())), "{path}");
    }
    for path in ["/dashboard/", "/dashboard/jobs", "/nowhere"] {
        assert_eq!(failure("GET", path, "").0, 401);
    }
    for (method, path, status, code) in [
        ("DELETE", "/v1/jobs", 405, "invalid"),
        ("POST", "/v1/jobs", 415, "invalid"),
        ("GET", "/v1/jobs/%ff", 400, "invalid"),
        ("GET", "/v1/jobs?recent=10001", 400, "invalid"),
        ("GET", "/nowhere", 404, "missing"),
    ] {
        assert_eq!(failure(method, path, &admin), (status, Some(code.into())), "{path}");
    }
    until(|| failure("GET", "/v1/status", &brief).0 == 401);
    site.edit_config("users = ['*', 'nobody']", "users = []");
    site.say("policy reload").ok();
    assert_eq!(failure("GET", "/v1/status", &user).0, 403);
}

#[test]
fn events_show_a_user_only_their_own_jobs_and_end_with_the_token() {
    let mut site = Site::serving("north --cpus 1");
    let remote = Remote::open(&mut site, "");
    let follow = |flags| {
        BufReader::new(remote.ask("GET", "/v1/events", &token(&site, flags))).lines().map(Result::unwrap)
    };
    let (admins, users) = (follow(""), follow("--user nobody"));
    let job = site.submit("-- sleep 1");
    let own = admins.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let states = own.filter(|event| text(&event["id"]).starts_with(&job)).map(|event| text(&event["state"]));
    assert_eq!(states.take(3).collect::<Vec<_>>(), ["waiting", "running", "done"]);
    site.say("vo create atlas").ok();
    site.say(&format!("token revoke {}", text(&site.list("token list")[1]["id"]))).ok();
    assert_eq!(users.filter(|line| line.starts_with("event: ")).collect::<Vec<_>>(), ["event: vo"]);
}

#[test]
fn one_address_gets_a_bounded_share_of_connections() {
    let mut site = Site::serving("north --cpus 1");
    let remote = Remote::open(&mut site, "");
    let idle: Vec<_> = (0..256).map(|_| TcpStream::connect(&remote.url[8..]).unwrap()).collect();
    let is_served = || remote.http.get(format!("{}/healthz", remote.url)).send().is_ok();
    assert!(!is_served());
    site.say("status").ok();
    drop(idle);
    until(is_served);
}

#[test]
fn an_admins_certificate_is_taken_at_a_reload_and_a_bad_one_changes_nothing() {
    let mut site = Site::serving("north --cpus 1");
    let (remote, token) = (Remote::open(&mut site, ""), token(&site, ""));
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    std::fs::write(site.dir().join("own.pem"), format!("\u{feff}{}", made.cert.pem())).unwrap();
    site.edit_config("[api]", "[api]\ncertificate = 'own.pem'\nkey = 'keys/api.key'");
    for line in ["policy check", "policy reload"] {
        site.say(line).refused(&["do not go together"]);
    }
    remote.say(&site, &token, "status").ok();
    std::fs::write(site.dir().join("keys/api.key"), made.key_pair.serialize_pem()).unwrap();
    site.say("policy reload").ok();
    remote.say(&site, &token, "status").refused(&["not trusted"]);
    remote.say(&site, &token, "--ca-file site/own.pem status").ok();
    site.shell("mv site/keys/api.key outside.key; ln -s ../../outside.key site/keys/api.key");
    site.say("policy reload").refused(&["might read it"]);
    site.shell("mv outside.key site/beside.key");
    site.edit_config("key = 'keys/api.key'", "key = 'beside.key'");
    site.say("policy reload").refused(&["might read it"]);
}

#[test]
fn a_restart_onto_a_port_that_is_taken_is_refused() {
    let site = Site::serving("north --cpus 1");
    let squatter = TcpListener::bind("127.0.0.1:0").unwrap();
    site.edit_config("[api]", &format!("[api]\nlisten = '{}'", squatter.local_addr().unwrap()));
    site.say("restart").refused(&["the daemon goes on", "cannot listen"]);
    drop(squatter);
    site.say("restart").ok();

    let (own, squatter) = (site.address(), TcpListener::bind("127.0.0.1:0").unwrap());
    site.edit_config(&own, &squatter.local_addr().unwrap().to_string());
    site.say("restart").refused(&["the daemon goes on", "[network]"]);
}

#[test]
fn the_port_without_tls_takes_no_token_and_is_not_opened_from_afar() {
    let mut site = Site::serving("north --cpus 1");
    let (remote, token) = (Remote::open(&mut site, ""), token(&site, ""));
    remote.say(&site, &token, "dashboard --local").refused(&["own machine"]);
    let url = text(&site.json("dashboard --local")["url"]).split_once("/#").unwrap().0.to_owned();
    assert_eq!(Remote { url, ..remote }.ask("GET", "/v1/status", &token).status(), 401);
}

#[test]
fn a_site_on_another_machine_does_not_choose_a_place_outside_the_folder() {
    let mut site = Site::serving("north --cpus 1");
    let (remote, token) = (Remote::open(&mut site, ""), token(&site, ""));
    let streams = format!("--output={0}/far/log --error={0}/far/errors/log", site.home().display());
    std::fs::write(
        site.home().join("job.sh"),
        format!("#!/bin/sh\n#SBATCH {streams}\necho hello; echo oh >&2\n"),
    )
    .unwrap();
    remote.say(&site, &token, "run job.sh").refused(&["cannot act as you", "--portable"]);
    remote.say(&site, &token, "run --input job.sh job.sh").ok();
    assert_eq!(site.shell("cat far/log; rm -r far"), "hello\n");
    remote.say(&site, &token, &format!("job fetch {} --to near", text(&site.list("jobs")[0]["id"]))).ok();
    assert_eq!(site.shell("test ! -e far && cat near/log near/log.2"), "hello\noh\n");
}

#[test]
fn a_user_has_only_so_many_tokens_and_gets_only_so_many_in_an_hour() {
    let mut site = Site::serving("north --cpus 1");
    let http = Client::builder().unix_socket(site.dir().join("api.sock")).build().unwrap();
    let made = |tries| {
        let make = |_: &u32| {
            http.post("http://localhost/v1/tokens").json(&json!({})).send().unwrap().status() == 200
        };
        (0..tries).filter(make).count()
    };
    assert_eq!(made(65), 64);
    site.say("token create").refused(&["revoke one"]);
    for round in 1..=4 {
        for token in site.list("token list") {
            let url = format!("http://localhost/v1/tokens/{}/revoke", text(&token["id"]));
            http.post(url).send().unwrap().error_for_status().unwrap();
        }
        assert_eq!(made(64), if round < 4 { 64 } else { 0 });
    }
    site.say("token create").refused(&["within an hour"]);
    site.reconfigure("# users = [\"*\"]", "users = ['nobody']");
    site.say("token create --user nobody").ok();
}

#[test]
fn schemathesis_finds_no_server_error() {
    if !crate::has("schemathesis") {
        return;
    }
    let (mut north, south) = Site::pair("cpus=8");
    let (remote, token) = (Remote::open(&mut north, ""), token(&north, ""));
    let job = north.submit("--cpus 2 -- true");
    south.say("agreement propose north --give unlimited").ok();
    // Real names and ids, so that requests get past the lookups. A home job would run whatever it made up.
    north.say("drain").ok();
    let reservation = text(&north.json("reserve --at south --cpus 2 --time 1h --start +2h")["id"]);
    let ids = [
        ("jobs", job.as_str()),
        ("contracts", &job),
        ("agreements", "south"),
        ("reservations", &reservation),
    ];
    let known = ids.map(|(kind, id)| {
        format!("[[operations]]\ninclude-path-regex = '^/v1/{kind}/'\nparameters = {{ id = '{id}' }}\n")
    });
    let config =
        format!("parameters = {{ vo = 'north', site = 'south', part = 'stdout' }}\n{}", known.concat());
    std::fs::write(north.home().join("schemathesis.toml"), config).unwrap();
    let examples = std::env::var("INTERTIE_TEST_EXAMPLES").unwrap_or("5".into());
    let checks = "not_a_server_error,response_schema_conformance,content_type_conformance";
    // A stream never ends, a restart cuts other requests, and the drain must stay.
    let said = north.shell(&format!(
        "schemathesis run {}/v1/openapi.json --tls-verify site/api.pem --header 'Authorization: Bearer {token}' \
         --checks {checks} --exclude-path-regex '/(events|restart|resume|drain)$' --phases fuzzing --mode all \
         --max-examples {examples} --seed 1 --suppress-health-check all --no-color",
        remote.url
    ));
    println!("{said}");
    assert!(said.contains(" passed"), "{said}");
    north.say("store check").ok();
}
