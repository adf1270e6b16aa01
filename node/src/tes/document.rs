//! The JSON of TES, with the names that the standard gives.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The fields after the semicolon may be absent or null, and are never shown as null.
macro_rules! documents {
    ($($name:ident { $($needed:ident: $kind:ty),*; $($optional:ident: $inner:ty),* })*) => {$(
        #[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct $name {
            $(pub(crate) $needed: $kind,)*
            $(#[serde(default, skip_serializing_if = "Option::is_none")] pub(crate) $optional: Option<$inner>,)*
        }
    )*};
}

pub(crate) type Pairs = BTreeMap<String, String>;

documents! {
    Task {
        ; id: String, state: State, name: String, description: String, inputs: Vec<Input>, outputs: Vec<Output>,
        resources: Resources, executors: Vec<Executor>, volumes: Vec<String>, tags: BTreeMap<String, Option<String>>, logs: Vec<TaskLog>,
        creation_time: String
    }
    Input { path: String; name: String, description: String, url: String, r#type: FileType, content: String, streamable: bool }
    Output { path: String, url: String; name: String, description: String, path_prefix: String, r#type: FileType }
    Resources {
        ; cpu_cores: u32, preemptible: bool, ram_gb: f64, disk_gb: f64, zones: Vec<String>,
        backend_parameters: BTreeMap<String, Option<String>>, backend_parameters_strict: bool
    }
    Executor {
        image: String, command: Vec<String>;
        workdir: String, stdin: String, stdout: String, stderr: String, env: Pairs, ignore_error: bool
    }
    TaskLog {
        logs: Vec<ExecutorLog>, outputs: Vec<OutputLog>;
        metadata: Pairs, start_time: String, end_time: String, system_logs: Vec<String>
    }
    ExecutorLog { exit_code: i32; start_time: String, end_time: String, stdout: String, stderr: String }
    OutputLog { url: String, path: String, size_bytes: String; }
    Created { id: String; }
    Cancelled { ; }
    Listed { tasks: Vec<Task>; next_page_token: String }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum FileType {
    File,
    Directory,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum State {
    Unknown,
    Queued,
    Initializing,
    Running,
    Paused,
    Complete,
    ExecutorError,
    SystemError,
    Canceled,
    Preempted,
    Canceling,
}

impl State {
    pub(crate) fn is_over(self) -> bool {
        matches!(
            self,
            Self::Complete | Self::ExecutorError | Self::SystemError | Self::Canceled | Self::Preempted
        )
    }
}

/// Clients that are generated from protocol buffers send an empty text for none.
pub(crate) fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

impl Task {
    pub(crate) fn inputs(&self) -> &[Input] {
        self.inputs.as_deref().unwrap_or_default()
    }

    pub(crate) fn outputs(&self) -> &[Output] {
        self.outputs.as_deref().unwrap_or_default()
    }

    pub(crate) fn executors(&self) -> &[Executor] {
        self.executors.as_deref().unwrap_or_default()
    }

    /// A task is tried once, so it has one log.
    pub(crate) fn log(&mut self) -> &mut TaskLog {
        let logs = self.logs.get_or_insert_default();
        logs.resize_with(1, TaskLog::default);
        &mut logs[0]
    }

    pub(crate) fn note(&mut self, line: String) {
        self.log().system_logs.get_or_insert_default().push(line);
    }
}

impl Input {
    /// Its URL, unless its content is given inline.
    pub(crate) fn source(&self) -> Option<&str> {
        given(&self.url).filter(|_| given(&self.content).is_none())
    }
}

impl Output {
    pub(crate) fn has_wildcards(&self) -> bool {
        self.path.contains(['*', '?', '['])
    }

    /// Whether its URL is sure to name a folder.
    pub(crate) fn is_many(&self) -> bool {
        self.has_wildcards() || self.r#type == Some(FileType::Directory)
    }
}
