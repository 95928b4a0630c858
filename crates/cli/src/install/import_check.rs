//! Tests whether a Python interpreter can import a Hetu tree.

use std::path::Path;
use std::process::{Command, Stdio};

/// Prints the interpreter, and then the outcome.
const PROGRAM: &str = include_str!("import_check.py");

/// Runs `import hetu` in a child process, and returns a report line.
pub fn check_import(python: &Path, tree: &Path) -> String {
    let output = Command::new(python)
        .args(["-B", "-c", PROGRAM])
        .arg(tree.join("python"))
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .output();
    let output = match output {
        Ok(output) => output,
        Err(cause) => {
            return format!(
                "`import hetu` was not checked: cannot run {}: {cause}",
                python.display()
            );
        }
    };
    let report = String::from_utf8_lossy(&output.stdout);
    let mut lines = report.lines();
    let interpreter = lines.next().map_or_else(|| python.display().to_string(), str::to_owned);
    match lines.next() {
        Some("") => format!("`import hetu` works with {interpreter}"),
        Some(cause) => format!("warning: `import hetu` fails with {interpreter}: {cause}"),
        None => format!("warning: `import hetu` fails with {interpreter}: {}", output.status),
    }
}
