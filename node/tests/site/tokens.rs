//! Bearer tokens.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};

use crate::harness::{Said, Site, text, until};

const ISSUER: &str = "https://auth.example.org";

struct Issuer(EcdsaKeyPair);

impl Issuer {
    fn new() -> Self {
        let secret = EcdsaKeyPair::generate_pkcs8(&ES256, &SystemRandom::new()).unwrap();
        Self(EcdsaKeyPair::from_pkcs8(&ES256, secret.as_ref(), &SystemRandom::new()).unwrap())
    }

    fn key_set(&self) -> String {
        let [x, y] = [1..33, 33..65].map(|part| URL_SAFE_NO_PAD.encode(&self.0.public_key().as_ref()[part]));
        json!({ "keys": [{ "kty": "EC", "crv": "P-256", "kid": "one", "x": x, "y": y }] }).to_string()
    }

    /// A sound token, but for `changes` to its claims or its `alg`.
    fn token(&self, changes: Value) -> String {
        let scope = "compute.create compute.read";
        let mut claims = json!({ "iss": ISSUER, "sub": "ada", "aud": "north", "exp": seconds(600), "wlcg.ver": "1.0", "scope": scope });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let header = json!({ "alg": changes.get("alg").unwrap_or(&"ES256".into()), "kid": "one" });
        let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!(
            "{signed}.{}",
            URL_SAFE_NO_PAD.encode(self.0.sign(&SystemRandom::new(), signed.as_bytes()).unwrap())
        )
    }
}

fn seconds(from_now: i64) -> i64 {
    jiff::Timestamp::now().as_second() + from_now
}

fn trusting(url: &str, keys: Option<&str>) -> Site {
    let site = Site::serving("north --cpus 2");
    for line in ["vo create atlas", "vo group add atlas/a"] {
        site.say(line).ok();
    }
    keys.into_iter().for_each(|keys| std::fs::write(site.dir().join("issuer"), keys).unwrap());
    let keys = if keys.is_some() { "keys = 'issuer'" } else { "" };
    site.append_config(&format!("[[issuer]]\nurl = '{url}'\nvo = 'atlas'\naudience = ['north']\n{keys}"));
    site.say("policy reload").ok();
    site
}

fn bearing(site: &Site, token: &str, line: &str) -> Said {
    site.command(line).env("BEARER_TOKEN", token).output().unwrap().into()
}

#[test]
fn each_bad_token_is_refused_with_its_cause() {
    let issuer = Issuer::new();
    let site = trusting(ISSUER, Some(&issuer.key_set()));
    let cases = [
        (json!({ "exp": seconds(-1) }), "it expired at"),
        (json!({ "nbf": seconds(300) }), "the skew allowed is 1m"),
        (json!({ "aud": ["south"] }), "its audience is [\"south\"]"),
        (json!({ "iss": "https://other.example.org" }), "not one that this site trusts"),
        (json!({ "alg": "none" }), "its algorithm is \"none\""),
        (json!({ "alg": "HS256" }), "its algorithm is \"HS256\""),
        (json!({ "scope": "compute.read" }), "lacks the scope compute.create"),
        (json!({ "scope": "storage.read:/", "wlcg.groups": ["/atlas"] }), "lacks the scope compute.create"),
        (json!({ "scope": "openid" }), "neither a compute scope nor wlcg.groups"),
        (json!({ "scope": "", "wlcg.groups": ["/cms/a"] }), "none of its groups is under /atlas"),
        (json!({ "wlcg.ver": "2.0" }), "wlcg.ver"),
    ];
    for (changes, cause) in cases {
        bearing(&site, &issuer.token(changes), "submit -- true").refused(&["the token is refused", cause]);
    }
    bearing(&site, &Issuer::new().token(json!({})), "submit -- true").refused(&["signature"]);
    bearing(&site, "a.b", "submit -- true").refused(&["no JSON Web Token", "--no-token"]);
    bearing(&site, &issuer.token(json!({ "scope": "compute.create" })), "run -- true")
        .refused(&["compute.read"]);
    assert!(site.list("jobs").is_empty());
    bearing(&site, "a.b", "--no-token jobs").ok();
}

#[test]
fn a_token_acts_by_its_scopes_or_else_its_groups() {
    let issuer = Issuer::new();
    let site = trusting(ISSUER, Some(&issuer.key_set()));
    let scoped = issuer.token(json!({ "nbf": seconds(30), "aud": "https://wlcg.cern.ch/jwt/v1/any" }));
    assert_eq!(bearing(&site, &scoped, "run -- echo $INTERTIE_GROUP").ok(), "/atlas\n");
    let job = &site.list("jobs")[0];
    assert_eq!(text(&job["user"]), format!("{ISSUER}#ada"));
    bearing(&site, &scoped, &format!("job cancel {}", text(&job["id"]))).refused(&["compute.cancel"]);

    let blind = issuer.token(json!({ "scope": "compute.create" }));
    bearing(&site, &scoped, "vo list").ok();
    bearing(&site, &blind, "vo list").refused(&["compute.read"]);
    bearing(&site, &blind, "explain -- true").ok();
    let south = Site::serving("south --cpus 1");
    site.lend("cpus=1", &south);
    south.say("agreement amend north --take cpus=2").ok();
    let http = reqwest::blocking::Client::builder().unix_socket(site.dir().join("api.sock")).build().unwrap();
    let shows_offer = |token| {
        let answer = http.get("http://localhost/v1/status").bearer_auth(token).send().unwrap();
        answer.error_for_status().unwrap().text().unwrap().contains("south")
    };
    until(|| shows_offer(&scoped));
    assert!(!shows_offer(&blind));

    let grouped = issuer.token(json!({ "sub": "bob", "scope": "openid", "wlcg.groups": ["/atlas/a"] }));
    std::fs::write(
        site.home().join(format!("bt_u{}", rustix::process::geteuid().as_raw())),
        format!("{grouped}\n"),
    )
    .unwrap();
    assert_eq!(site.say("run -- echo $INTERTIE_GROUP").ok(), "/atlas/a\n");
    site.say("submit --vo atlas -- true").refused(&["good only for /atlas/a"]);
    assert_eq!([site.list("jobs").len(), site.list("--no-token jobs").len()], [1, 2]);
}

#[test]
fn keys_are_fetched_once_and_kept_across_a_restart() {
    let (issuer, listener) = (Issuer::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", listener.local_addr().unwrap());
    let pages = [
        ("/.well-known/openid-configuration", json!({ "jwks_uri": format!("{url}/keys") }).to_string()),
        ("/keys", issuer.key_set()),
    ];
    let server = std::thread::spawn(move || {
        for ((path, body), stream) in pages.into_iter().zip(listener.incoming().flatten()) {
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            assert_eq!(request[0], format!("GET {path} HTTP/1.1"));
            write!(
                &stream,
                "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            )
            .unwrap();
        }
    });
    let (mut site, token) = (trusting(&url, None), issuer.token(json!({ "iss": url })));
    bearing(&site, &token, "jobs").ok();
    server.join().unwrap();
    site.reconfigure("", "");
    bearing(&site, &token, "run -- true").ok();
}

#[test]
fn tokens_made_by_the_scitokens_tools_are_accepted() {
    let tool = |name: &str, words: &[&str]| {
        Command::new(format!("scitokens-admin-create-{name}")).args(words).output()
    };
    if tool("key", &["--help"]).is_err() {
        return crate::skipped(format_args!(
            "the SciTokens tools are not installed; `pip install scitokens` has them"
        ));
    }
    let made = |name, words: &[&str]| Said::from(tool(name, words).unwrap()).ok();
    let secret = tempfile::NamedTempFile::new().unwrap();
    let path = secret.path().to_str().unwrap();
    for public in ["--jwks-public", "--pem-public"] {
        std::fs::write(path, made("key", &["--create-keys", "--pem-private"])).unwrap();
        let keys = made("key", &["--private-keyfile", path, public]);
        let id =
            serde_json::from_str(&keys).map_or("any".into(), |keys: Value| text(&keys["keys"][0]["kid"]));
        let claims = ["sub=ada", "aud=north", "ver=scitoken:2.0", "scope=compute.create compute.read"];
        let token =
            made("token", &[&["--keyfile", path, "--key_id", &id, "--issuer", ISSUER], &claims[..]].concat());
        assert_eq!(
            bearing(&trusting(ISSUER, Some(&keys)), &token, "run -- echo $INTERTIE_GROUP").ok(),
            "/atlas\n"
        );
    }
}
