//! What the PMI server answers to each request.

use super::wire::{Message, Version};
use super::{Failure, Server, Wait};

const LONGEST_KEY: usize = 64;
const LONGEST_VALUE: usize = 1024;
const LONGEST_NAME: usize = 256;
/// The most bytes in all tables together. An entry counts as its key, its value and `ENTRY_COST`.
const MOST_BYTES: usize = 64 << 20;
const ENTRY_COST: usize = 128;

const OK: (&str, &[u8]) = ("rc", b"0");
const FAILED: (&str, &[u8]) = ("rc", b"1");

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Table {
    Keys,
    NodeAttributes,
    Services,
}

impl Server {
    /// Handles one request of a rank. An error says what the task has done that ends the step.
    pub(super) fn handle(&mut self, rank: usize, request: Message) -> Result<(), String> {
        let command = request.text("cmd");
        match (self.ranks[rank].version, command.as_str()) {
            (_, "abort") => self.abort(rank, &request),
            (None, "init") => self.init(rank, &request),
            (None, _) => return Err("sent a PMI request before its init".into()),
            (Some(version), "finalize") => {
                self.ranks[rank].version = None;
                let answer = if version == Version::One { "finalize_ack" } else { "finalize-response" };
                self.reply(rank, &request, answer, &[OK]);
            }
            (_, "barrier_in" | "kvs-fence") => return self.defer(rank, Wait::Fence, request),
            (_, "ring") => return self.defer(rank, Wait::Ring, request),
            (_, "info-getnodeattr") if request.text("wait").eq_ignore_ascii_case("true") => {
                return self.defer(rank, Wait::NodeAttribute, request);
            }
            (Some(Version::One), _) => return self.answer_version_one(rank, &command, &request),
            (Some(Version::Two), _) => return self.answer_version_two(rank, &command, &request),
        }
        Ok(())
    }

    fn init(&mut self, rank: usize, request: &Message) {
        let (version, outcome, major, minor) = match request.text("pmi_version").as_str() {
            "1" => (Some(Version::One), OK, b"1", b"1"),
            "2" => (Some(Version::Two), OK, b"2", b"0"),
            _ => (None, FAILED, b"2", b"0"),
        };
        self.ranks[rank].version = version;
        let fields = [outcome, ("pmi_version", major), ("pmi_subversion", minor)];
        self.reply(rank, request, "response_to_init", &fields);
    }

    fn abort(&mut self, rank: usize, request: &Message) {
        let status = request.text("exitcode").parse::<i64>().map_or(1, |code| code as u8);
        self.failure
            .get_or_insert(Failure { why: format!("task {rank} has aborted the MPI program"), status });
    }

    fn answer_version_one(&mut self, rank: usize, command: &str, request: &Message) -> Result<(), String> {
        let number = |number: usize| number.to_string().into_bytes();
        let found = |value: Option<Vec<u8>>, name| value.map(|value| vec![(name, value)]);
        let (answer, fields) = match command {
            "get_maxes" => {
                let most = [
                    ("kvsname_max", LONGEST_NAME),
                    ("keylen_max", LONGEST_KEY),
                    ("vallen_max", LONGEST_VALUE),
                ];
                ("maxes", Some(most.map(|(name, most)| (name, number(most))).into()))
            }
            "get_universe_size" => ("universe_size", Some(vec![("size", number(self.ranks.len()))])),
            "get_appnum" => ("appnum", Some(vec![("appnum", b"-1".into())])),
            "get_my_kvsname" => ("my_kvsname", Some(vec![("kvsname", self.name.clone().into())])),
            "put" => ("put_result", self.put(Table::Keys, request, "key", "value")),
            "get" => ("get_result", found(self.key(request), "value")),
            "publish_name" => ("publish_result", self.put(Table::Services, request, "service", "port")),
            "unpublish_name" => ("unpublish_result", self.unpublish(request, "service")),
            "lookup_name" => ("lookup_result", found(self.get(Table::Services, request, "service"), "port")),
            "init" => return Err("started an MPI program while its last one had not finalized".into()),
            _ => return Err(unserved(request.get("mcmd").map_or(command, |_| "spawn"))),
        };
        // Clients read the outcome of a request about a service from `info`.
        let info = ("info", if fields.is_some() { &b"ok"[..] } else { b"fail" });
        self.conclude(rank, request, answer, fields, command.ends_with("_name").then_some(info));
        Ok(())
    }

    fn answer_version_two(&mut self, rank: usize, command: &str, request: &Message) -> Result<(), String> {
        let found = |value: Option<Vec<u8>>| match value {
            Some(value) => Some(vec![("found", b"TRUE".into()), ("value", value)]),
            None => Some(vec![("found", b"FALSE".into())]),
        };
        let fields = match command {
            "fullinit" => Some(vec![
                ("pmi-version", b"2".into()),
                ("pmi-subversion", b"0".into()),
                ("rank", rank.to_string().into()),
                ("size", self.ranks.len().to_string().into()),
                ("appnum", b"-1".into()),
                ("debugged", b"FALSE".into()),
                ("pmiverbose", b"FALSE".into()),
            ]),
            "job-getid" => Some(vec![("jobid", self.name.clone().into())]),
            "kvs-put" => self.put(Table::Keys, request, "key", "value"),
            "kvs-get" => found(self.key(request)),
            "info-putnodeattr" => self.put(Table::NodeAttributes, request, "key", "value"),
            "info-getnodeattr" => found(self.get(Table::NodeAttributes, request, "key")),
            "info-getjobattr" => found(self.job_attribute(request)),
            "name-publish" => self.put(Table::Services, request, "name", "port"),
            "name-unpublish" => self.unpublish(request, "name"),
            "name-lookup" => self.get(Table::Services, request, "name").and_then(|port| found(Some(port))),
            _ => return Err(unserved(command)),
        };
        self.conclude(rank, request, &format!("{command}-response"), fields, None);
        Ok(())
    }

    /// Sends the fields of a request that has succeeded, or tells that it has failed.
    fn conclude(
        &mut self,
        rank: usize,
        to: &Message,
        answer: &str,
        fields: Fields,
        more: Option<(&str, &[u8])>,
    ) {
        let mut all = vec![if fields.is_some() { OK } else { FAILED }];
        all.extend(more.into_iter().chain(fields.iter().flatten().map(|(name, value)| (*name, &value[..]))));
        self.reply(rank, to, answer, &all);
    }

    fn defer(&mut self, rank: usize, wait: Wait, request: Message) -> Result<(), String> {
        match self.ranks[rank].waiting.replace((wait, request)) {
            Some(_) => Err("waits for two PMI answers at once".into()),
            None => Ok(()),
        }
    }

    /// Answers the waiting ranks for which the others have now done their part.
    pub(super) fn answer_waiting(&mut self) {
        let size = self.ranks.len();
        let all_at =
            |wanted| self.ranks.iter().all(|rank| matches!(rank.waiting, Some((wait, _)) if wait == wanted));
        if all_at(Wait::Fence) || all_at(Wait::Ring) {
            let all: Vec<_> = self.ranks.iter_mut().filter_map(|rank| rank.waiting.take()).collect();
            for (rank, (wait, request)) in all.iter().enumerate() {
                if *wait == Wait::Ring {
                    let left = all[(rank + size - 1) % size].1.get("ring-right").unwrap_or_default();
                    let right = all[(rank + 1) % size].1.get("ring-left").unwrap_or_default();
                    let place = rank.to_string();
                    let fields =
                        [OK, ("ring-count", place.as_bytes()), ("ring-left", left), ("ring-right", right)];
                    self.reply(rank, request, "ring-response", &fields);
                } else if request.version == Version::One {
                    self.reply(rank, request, "barrier_out", &[OK]);
                } else {
                    self.reply(rank, request, "kvs-fence-response", &[OK]);
                }
            }
        }
        for rank in 0..size {
            if let Some((Wait::NodeAttribute, request)) = &self.ranks[rank].waiting
                && let Some(value) = self.get(Table::NodeAttributes, request, "key")
                && let Some((_, request)) = self.ranks[rank].waiting.take()
            {
                self.reply(
                    rank,
                    &request,
                    "info-getnodeattr-response",
                    &[OK, ("found", b"TRUE"), ("value", &value)],
                );
            }
        }
    }

    /// Stores an entry in a table. `key` and `value` name the fields of the request that hold its key and its value.
    fn put(&mut self, table: Table, request: &Message, key: &str, value: &str) -> Fields {
        let (key, value) = (request.get(key)?, request.get(value)?);
        let longest_key = if table == Table::Services { LONGEST_NAME } else { LONGEST_KEY };
        let entry = (table, key.to_vec());
        let replaced = self.entries.get(&entry).map_or(0, |old| cost(key, old));
        let stored_bytes = self.stored_bytes - replaced + cost(key, value);
        if key.len() > longest_key || value.len() > LONGEST_VALUE || stored_bytes > MOST_BYTES {
            return None;
        }
        self.stored_bytes = stored_bytes;
        self.entries.insert(entry, value.into());
        Some(Vec::new())
    }

    fn get(&self, table: Table, request: &Message, key: &str) -> Option<Vec<u8>> {
        self.entries.get(&(table, request.get(key)?.into())).cloned()
    }

    fn unpublish(&mut self, request: &Message, key: &str) -> Fields {
        let name = request.get(key)?;
        self.stored_bytes -= cost(name, &self.entries.remove(&(Table::Services, name.into()))?);
        Some(Vec::new())
    }

    /// Looks up the key that a request names. Version 1 has no request for the job's attributes, so they are found
    /// among the keys too.
    fn key(&self, request: &Message) -> Option<Vec<u8>> {
        self.get(Table::Keys, request, "key").or_else(|| self.job_attribute(request))
    }

    fn job_attribute(&self, request: &Message) -> Option<Vec<u8>> {
        match request.get("key")? {
            // From node 0 on, there is one node, and it has all the ranks.
            b"PMI_process_mapping" => Some(format!("(vector,(0,1,{}))", self.ranks.len()).into()),
            b"universeSize" => Some(self.ranks.len().to_string().into()),
            _ => None,
        }
    }
}

/// The fields of an answer, or `None` if the request has failed.
type Fields = Option<Vec<(&'static str, Vec<u8>)>>;

fn cost(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_COST
}

fn unserved(command: &str) -> String {
    let command: String = command.chars().take(40).collect();
    format!("sent the PMI request {command:?}, which is not served here; start the program with mpiexec")
}
