//! GA4GH TES, with real clients, a real S3 server and real accounts.

use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::ports;
use crate::harness::{Site, text, until};
use crate::images::Registry;
use crate::manual::examples;
use crate::people::{Daemon, People};
use crate::remote::{Remote, token};
use crate::workflows::{HERE, activated, environment};

const TASKS: &str = "/ga4gh/tes/v1/tasks";

struct Caller<'a>(&'a Remote, String);

impl Caller<'_> {
    fn get(&self, rest: &str) -> Value {
        self.0.ask("GET", &format!("{TASKS}{rest}"), &self.1).json().unwrap()
    }

    #[track_caller]
    fn create(&self, task: &Value) -> String {
        let answer: Value = self.0.post(TASKS, &self.1, task).json().unwrap();
        answer["id"].as_str().unwrap_or_else(|| panic!("{answer}")).into()
    }

    #[track_caller]
    fn is_refused(&self, task: &Value, words: &str) {
        let answer = self.0.post(TASKS, &self.1, task);
        let (status, body) = (answer.status(), answer.text().unwrap());
        assert!(status.is_client_error() && body.contains(words), "{status} {body}");
    }

    #[track_caller]
    fn ended(&self, id: &str, state: &str) -> Value {
        until(|| {
            !["QUEUED", "RUNNING", "CANCELING"]
                .contains(&text(&self.get(&format!("/{id}"))["state"]).as_str())
        });
        let task = self.get(&format!("/{id}?view=FULL"));
        assert_eq!(task["state"], state, "{task}");
        task["logs"][0].clone()
    }
}

/// A home that listens on TCP and has an image in its project, and its partner.
fn federation() -> Option<(Site, Site, Remote, String)> {
    let (mut north, south) = Site::pair("unlimited");
    (crate::has("umoci") && south.has_sandbox()).then_some(())?;
    north.in_project(&format!("bash {HERE}/system-image.sh")).ok();
    let (remote, image) =
        (Remote::open(&mut north, ""), format!("oci:{}/project/image:one", north.home().display()));
    Some((north, south, remote, image))
}

/// A registry that has the site's image, and the image's name there.
fn published(site: &Site) -> Option<(Registry, String)> {
    let registry = Registry::start(true).filter(|_| crate::has("skopeo"))?;
    let name = format!("{}/tools:1", registry.address);
    site.in_project(&format!("skopeo copy -q --dest-tls-verify=false oci:image:one docker://{name}")).ok();
    Some((registry, name))
}

/// A task that copies one URL to another.
fn copying(image: &str, from: &str, to: &str) -> Value {
    json!({
        "inputs": [{ "url": from, "path": "/data/in" }],
        "outputs": [{ "url": to, "path": "/data/out" }],
        "executors": [{ "image": image, "command": ["cp", "-r", "/data/in", "/data/out"] }],
    })
}

#[test]
fn py_tes_runs_tasks_at_a_partner() {
    let Some((north, _south, remote, image)) = environment().and_then(|_| federation()) else { return };
    std::fs::write(north.home().join("project/page.py"), examples("guides/tes.md", "python").concat())
        .unwrap();
    let set = format!("export IMAGE={image} INTERTIE_URL={} REQUESTS_CA_BUNDLE=../site/api.pem", remote.url);
    let script = format!(
        "{}\n{set}; python page.py; python {HERE}/clients/use_tes.py",
        examples("guides/tes.md", "sh").concat()
    );
    assert_eq!(activated(&north, &script).ok(), "COMPLETE apple\npear\n\npassed\n");
    let caller = Caller(&remote, token(&north, ""));
    let names = |query: &str| {
        let tasks = caller.get(&format!("?view=BASIC&{query}"));
        tasks["tasks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|task| text(&task["name"]))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let queries = [
        "tag_key=kind",
        "tag_key=kind&tag_value=long&tag_key=lab",
        "tag_key=lab&tag_value=b",
        "name_prefix=fa",
        "state=EXECUTOR_ERROR",
    ];
    assert_eq!(queries.map(names), ["failing whole", "whole", "", "failing", "failing"]);
    let stranger = Caller(&remote, token(&north, "--user nobody"));
    let id = text(&caller.get("")["tasks"][0]["id"]);
    assert_eq!(
        (stranger.get("")["tasks"].clone(), stranger.get(&format!("/{id}"))["error"]["code"].clone()),
        (json!([]), json!("missing"))
    );
}

#[test]
fn what_a_task_cannot_have_is_refused_by_name_when_it_is_created() {
    let Some((north, _south, remote, image)) = federation() else { return };
    north.in_project("echo pear > in; ln -s ../site/keys link; mkfifo pipe").ok();
    let (caller, top) =
        (Caller(&remote, token(&north, "")), north.home().join("project").display().to_string());
    let (from, to) = (format!("{top}/in"), format!("{top}/out"));
    let with = |field: &str, value: Value| {
        let mut task = copying(&image, &from, &to);
        task[field] = value;
        task
    };
    let cases = [
        (copying(&image, "gs://a/b", &to), "gs://"),
        (copying(&image, &from, "https://127.0.0.1/b"), "not supported for an output"),
        (copying(&image, "s3://a/b", &to), "[[storage]]"),
        (copying(&image, &format!("{top}/link"), &to), "the site's own folder"),
        (copying(&image, &format!("{top}/pipe"), &to), "neither a file nor a folder"),
        (copying(&image, &format!("{top}/absent"), &to), "No such file"),
        (copying(&image, &from, &format!("{top}/in/x")), "is no folder"),
        (with("colour", json!(1)), "colour"),
        (with("volumes", json!(["/proc/x"])), "/proc/x"),
        (with("executors", json!([])), "executors"),
        (with("outputs", json!([{ "url": to, "path": "/a/*" }])), "path_prefix"),
        (
            with(
                "resources",
                json!({ "backend_parameters": { "VmSize": "a" }, "backend_parameters_strict": true }),
            ),
            "VmSize",
        ),
        (with("resources", json!({ "backend_parameters": { "time": "soon" } })), "soon"),
    ];
    cases.iter().for_each(|(task, words)| caller.is_refused(task, words));
    for flags in ["--no-files", "--user nobody"] {
        let caller = Caller(&remote, token(&north, flags));
        caller.is_refused(&copying(&image, &from, &to), "may not use files");
        caller.is_refused(&copying("127.0.0.1:9/tool", &from, &to), "`registries`");
    }
    assert_eq!(caller.get("")["tasks"], json!([]));

    let lenient = with(
        "resources",
        json!({ "ram_gb": 0.5, "zones": ["south"], "backend_parameters": { "VmSize": "a", "Time": "3m" } }),
    );
    let log = caller.ended(&caller.create(&lenient), "COMPLETE");
    let job = north.json(&format!("job show {}", text(&log["metadata"]["job.0"])));
    assert!(text(&log["system_logs"][0]).contains("VmSize") && job["site"] == "south", "{log}");
    assert_eq!([&job["time_s"], &job["memory_bytes"]], [180, 512 << 20]);

    let stolen = north.json("token create");
    let id = Caller(&remote, text(&stolen["token"]))
        .create(&with("executors", json!([{ "image": image, "command": ["sleep", "600"] }])));
    north.say(&format!("token revoke {}", text(&stolen["id"]))).ok();
    caller.ended(&id, "CANCELED");
}

#[test]
fn a_task_goes_on_after_its_daemon_is_killed_and_no_executor_runs_twice() {
    let Some((mut north, _south, remote, image)) = federation() else { return };
    let (caller, out) = (Caller(&remote, token(&north, "")), north.home().join("out"));
    let step = |line: &str| json!({ "image": image, "command": ["sh", "-c", line] });
    let id = caller.create(&json!({
        "executors": [step("echo one >> /v/log; sleep 2"), step("echo two >> /v/log")],
        "outputs": [{ "url": out, "path": "/v/log" }],
        "resources": { "cpu_cores": 2 },
    }));
    for state in ["QUEUED", "RUNNING"] {
        until(|| state == "QUEUED" || caller.get(&format!("/{id}"))["state"] != "QUEUED");
        north.end(Signal::KILL);
        north.start();
    }
    caller.ended(&id, "COMPLETE");
    assert_eq!((north.shell("cat out").as_str(), north.list("jobs").len()), ("one\ntwo\n", 2));
}

#[test]
fn a_task_has_only_its_users_rights_under_root_and_under_a_deputy() {
    let Some(people) = People::new().filter(|_| crate::has("umoci")) else { return };
    for daemon in [Daemon::Root, Daemon::WithDeputy] {
        let mut shared = people.site(None, daemon);
        let (remote, [ada, bob]) = (
            Remote::open(&mut shared.site, ""),
            ["ada", "bob"].map(|user| shared.home(user).display().to_string()),
        );
        shared.sh("bob", "echo secret > private").ok();
        let script = std::fs::read_to_string(format!("{HERE}/system-image.sh")).unwrap();
        shared.sh("ada", &format!("rm -rf work; mkdir work; cd work\n{script}")).ok();
        shared.sh("ada", &format!("cd work; echo pear > in; echo own > ../beside; mkdir set; ln -s {bob}/private link; ln -s {bob}/private set/link; ln -s ../beside near")).ok();
        let caller =
            Caller(&remote, shared.sh("ada", "intertie token create --files work").ok().trim().into());
        let copy = |from: &str, to: &str| {
            copying(&format!("oci:{ada}/work/image:one"), &format!("{ada}/work/{from}"), to)
        };
        let out = format!("{ada}/work/new/out");
        caller.is_refused(&copy("link", &out), "Permission denied");
        caller.is_refused(&copy("near", &out), "the folder of your token");
        caller.is_refused(&copy("in", &format!("{bob}/out")), "cannot write");
        assert!(
            caller
                .ended(&caller.create(&copy("set", &out)), "SYSTEM_ERROR")
                .to_string()
                .contains("Permission denied")
        );
        caller.ended(&caller.create(&copy("in", &out)), "COMPLETE");
        assert_eq!(shared.sh("ada", "stat -c %U work/new/out; cat work/new/out").ok(), "ada\npear\n");
        let plain = Caller(&remote, shared.sh("ada", "intertie token create").ok().trim().into());
        plain.is_refused(
            &copy("in", "/etc/out"),
            if daemon == Daemon::Root { "Permission denied" } else { "--files FOLDER" },
        );
    }
}

#[test]
fn a_caller_without_files_gets_an_image_only_from_a_registry_that_the_admin_has_named() {
    let Some((north, _south, remote, _)) = federation() else { return };
    let Some((registry, image)) = published(&north) else { return };
    let caller = Caller(&remote, token(&north, "--user nobody"));
    let task = json!({
        "inputs": [{ "content": "pear", "path": "/in" }],
        "tags": { "parent_workflow_id": null },
        "executors": [{ "image": image, "command": ["cat", "/in"] }],
    });
    caller.is_refused(&task, "`registries`");
    north.append_config(&format!("[tes]\nregistries = ['{}']", registry.address));
    north.say("policy reload").ok();
    assert_eq!(caller.ended(&caller.create(&task), "COMPLETE")["logs"][0]["stdout"], "pear");
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

#[test]
fn storage_is_read_and_written_by_home_only_where_the_admin_allows() {
    let Some((mut north, south, remote, image)) =
        ["weed", "curl", "python3"].into_iter().all(crate::has).then(federation).flatten()
    else {
        return;
    };
    let (first, web) = (ports(8), ports(1));
    let identities = json!({ "identities": [{ "name": "site", "credentials": [{ "accessKey": "AKIAEXAMPLE", "secretKey": "s3cret" }], "actions": ["Admin", "Read", "Write", "List"] }] });
    north.shell(&format!("mkdir weed web web/open; echo '{identities}' > s3.json; printf '\\357\\273\\277s3cret\\r\\n' > site/keys/s3-secret; echo pear > web/open/a; echo closed > web/b"));
    let mut weed = Command::new("weed");
    weed.args([
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-dir=weed",
        "-s3",
        "-s3.config=s3.json",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=50",
        "-volume.minFreeSpace=0",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]);
    for (name, port) in ["master", "volume", "filer", "s3"].into_iter().zip((first..).step_by(2)) {
        weed.args([format!("-{name}.port={port}"), format!("-{name}.port.grpc={}", port + 1)]);
    }
    let start = |command: &mut Command| {
        Server(command.current_dir(north.home()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    };
    let _servers =
        [start(&mut weed), start(Command::new("python3").args([format!("{HERE}/web.py"), web.to_string()]))];
    let endpoint = format!("http://127.0.0.1:{}", first + 6);
    let curl = format!(
        "curl -sf --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -u AKIAEXAMPLE:s3cret {endpoint}"
    );
    until(|| {
        north.in_project(&format!("{curl}/results -X PUT || true; {curl}/results/probe -X PUT -d a")).status
            == 0
    });
    let config = examples("guides/tes.md", "toml")
        .concat()
        .replace("https://s3.example.org", &endpoint)
        .replace("data.example.org", &format!("localhost:{web}"));
    let user = text(&north.json("token create")["user"]);
    north.append_config(&config.replace("bob", &user).replace("\"docker.io\", \"quay.io\"", ""));
    north.end(Signal::TERM);
    north.prefix = vec!["env".into(), format!("SSL_CERT_FILE={}/api.pem", north.dir().display())];
    north.start();

    let (caller, out) = (Caller(&remote, token(&north, "")), north.home().join("out").display().to_string());
    let run = |from: &str, to: &str, state| {
        caller.ended(&caller.create(&copying(&image, from, to)), state).to_string()
    };
    run(&format!("https://localhost:{web}/open/a"), "s3://results/lab/one/a b+ü", "COMPLETE");
    run("s3://results/lab/one/", "s3://results/lab/two", "COMPLETE");
    let mut task = copying(&image, "s3://results/lab/two/a b+ü", &out);
    task["resources"] = json!({ "cpu_cores": 2 });
    caller.ended(&caller.create(&task), "COMPLETE");
    assert_eq!(north.shell("cat out"), "pear\n");
    let absent = run("s3://results/lab/absent", &out, "SYSTEM_ERROR");
    assert!(absent.contains("404") && !absent.contains("Signature"), "{absent}");
    assert!(run(&format!("https://localhost:{web}/open/away"), &out, "SYSTEM_ERROR").contains("redirects"));
    caller.is_refused(&copying(&image, "s3://results/probe", &out), "does not let you read");
    Caller(&remote, token(&north, "--user nobody"))
        .is_refused(&copying(&image, "s3://results/lab/one/", &out), "does not let you read");
    assert_eq!(south.shell("grep -rlE -D skip 's3cret|AKIAEXAMPLE' site || true"), "");
}

/// Its token has no files and the site allows no registry, so nothing that it makes up is read, written or contacted.
#[test]
fn schemathesis_finds_no_server_error_in_tes() {
    let Some((north, _south, remote, image)) = crate::has("schemathesis").then(federation).flatten() else {
        return;
    };
    let caller = Caller(&remote, token(&north, ""));
    let id = caller.create(&json!({ "executors": [{ "image": image, "command": ["ls"] }] }));
    caller.ended(&id, "COMPLETE");
    let known = format!("[[operations]]\ninclude-path-regex = 'tasks/'\nparameters = {{ id = '{id}' }}\n");
    std::fs::write(north.home().join("schemathesis.toml"), known).unwrap();
    let examples = std::env::var("INTERTIE_TEST_EXAMPLES").unwrap_or("5".into()).parse::<u32>().unwrap() * 5;
    let said = north.shell(&format!(
        "schemathesis run {}/ga4gh/tes/v1/openapi.json --tls-verify site/api.pem --header 'Authorization: Bearer {}' \
         --checks not_a_server_error,response_schema_conformance,content_type_conformance --phases fuzzing --mode all \
         --max-examples {examples} --seed 1 --suppress-health-check all --no-color",
        remote.url,
        token(&north, "--no-files")
    ));
    assert!(said.contains(" passed"), "{said}");
}

#[test]
#[ignore = "it needs Cromwell, which is large and slow to start"]
fn cromwell_runs_a_scatter_and_a_glob_at_a_partner() {
    let Some((north, _south, remote, _)) = crate::has("cromwell").then(federation).flatten() else {
        return;
    };
    let Some((_registry, image)) = published(&north) else { return };
    let project = north.home().join("project");
    std::fs::write(project.join("config"), examples("guides/tes.md", "hocon").concat()).unwrap();
    std::fs::write(
        project.join("inputs"),
        json!({ "pieces.words": project.join("words"), "pieces.image": image }).to_string(),
    )
    .unwrap();
    let said = north.in_project(&format!(
        "{}\nexport INTERTIE_URL={} PATH=$PATH:'{}'; echo pear > words
         export JAVA_HOME=$(realpath $(type -P java) | sed s,/bin/java,,)
         keytool -importcert -noprompt -file ../site/api.pem -keystore trust -storepass unused
         JAVA_TOOL_OPTIONS='--add-exports=java.base/sun.security.util=ALL-UNNAMED -Dconfig.file=config -Djavax.net.ssl.trustStore=trust -Djavax.net.ssl.trustStorePassword=unused' \
         timeout -s KILL 600 cromwell run {HERE}/clients/scatter.wdl --inputs inputs --metadata-output metadata",
        examples("guides/tes.md", "sh").concat(),
        remote.url,
        std::env::var("PATH").unwrap()
    ));
    said.ok();
    let metadata: Value = serde_json::from_str(&north.shell("cat project/metadata")).unwrap();
    assert_eq!(
        metadata["outputs"]["pieces.lines"],
        json!([1, 1, 2, 2, 3].map(|n| format!("pear {n} at south")))
    );
    assert_eq!(north.list("jobs")[0]["time_s"], 420);
}
