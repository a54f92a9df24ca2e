//! Tables, progress bars and questions. Text from rows is never sent to a terminal as it is.

use std::{
    cell::RefCell,
    fmt::Display,
    io::{IsTerminal, Write},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use comfy_table::{Table, presets};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use serde_json::Value;

use crate::config::SettingsError;

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

/// Among many outboxes this is no failure, unless it is so in all.
#[derive(Debug)]
pub struct NotFound(pub String);

impl Display for NotFound {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for NotFound {}

#[derive(Default)]
struct Terminal {
    bars: MultiProgress,
    /// While a command acts on one of many outboxes: its name, and what has been said of it.
    capture: Option<(String, String)>,
    is_all_confirmed: bool,
}

thread_local! {
    static TERMINAL: RefCell<Terminal> = RefCell::default();
}

/// Also returns what the work would have printed.
pub async fn captured<T>(outbox: &str, work: impl Future<Output = T>) -> (String, T) {
    TERMINAL.with_borrow_mut(|terminal| terminal.capture = Some((outbox.into(), String::new())));
    let result = work.await;
    (TERMINAL.with_borrow_mut(|terminal| terminal.capture.take()).unwrap_or_default().1, result)
}

fn is_captured(line: &impl Display) -> bool {
    TERMINAL
        .with_borrow_mut(|terminal| terminal.capture.as_mut().map(|(_, text)| *text += &format!("{line}\n")).is_some())
}

/// Goes to standard error, beside the answer.
pub fn remark(text: impl Display) {
    if !is_captured(&text) {
        TERMINAL.with_borrow(|terminal| terminal.bars.suspend(|| eprintln!("{text}")));
    }
}

/// Unlike `println!`, this does not panic when the reader has gone.
pub fn print(text: impl Display) -> Result<()> {
    if is_captured(&text) { Ok(()) } else { Ok(writeln!(std::io::stdout(), "{text}")?) }
}

pub fn print_json(value: &Value) -> Result<()> {
    // serde_json escapes the ASCII controls only.
    let escape = |letter: char| match letter {
        _ if !letter.is_ascii() && is_unsafe(letter) => format!("\\u{:04x}", letter as u32),
        _ => letter.to_string(),
    };
    print(format!("{value:#}").chars().map(escape).collect::<String>())
}

/// An object's fields, a line for each that is set.
pub fn print_fields(report: &Value) -> Result<()> {
    for (name, value) in report.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        print(format!("{name:<17}{}", printable(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))))?;
    }
    Ok(())
}

pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if is_unsafe(letter) { letter.escape_default().to_string() } else { letter.to_string() })
        .collect()
}

/// Controls, and the marks that reverse the direction of text.
fn is_unsafe(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn table<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// For a table's cell.
pub fn shortened(text: Option<&str>, letters: usize) -> String {
    match text {
        None => "-".into(),
        Some("") => "\"\"".into(),
        Some(text) if text.chars().count() > letters => text.chars().take(letters - 1).chain(['…']).collect(),
        Some(text) => text.into(),
    }
}

pub fn age(seconds: f64) -> String {
    let whole = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    if seconds < 1.0 {
        format!("{:.0}ms", seconds * 1e3)
    } else {
        whole.split(' ').take(2).collect::<Vec<_>>().join(" ")
    }
}

pub fn rows(count: u64) -> String {
    format!("{count} {}", if count == 1 { "row" } else { "rows" })
}

/// Drawn on standard error, and only if that is a terminal.
pub fn progress(length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:40} {percent}% {msg}").expect("the template is valid");
    TERMINAL.with_borrow(|terminal| terminal.bars.add(ProgressBar::new(length).with_style(style)))
}

/// Shows on a terminal that work of unknown length is under way.
pub async fn while_busy<T>(what: &'static str, work: impl Future<Output = T>) -> T {
    let style = ProgressStyle::with_template("{spinner} {msg}, {elapsed}").expect("the template is valid");
    let spinner = TERMINAL
        .with_borrow(|terminal| terminal.bars.add(ProgressBar::new_spinner().with_style(style).with_message(what)));
    spinner.enable_steady_tick(Duration::from_millis(100));
    let result = work.await;
    spinner.finish_and_clear();
    result
}

pub async fn searching<T>(search: impl Future<Output = T>) -> T {
    while_busy("searching the table", search).await
}

pub fn confirm(question: &str) -> Result<()> {
    if !std::io::stdin().is_terminal() {
        bail!(SettingsError(vec![format!("{question} There is no terminal to ask on; pass --yes.")]));
    }
    TERMINAL.with_borrow_mut(|terminal| {
        let mut answer = String::new();
        if !terminal.is_all_confirmed {
            terminal.bars.suspend(|| {
                match &terminal.capture {
                    Some((outbox, _)) => eprint!("{outbox}: {question} [y/N/all outboxes] "),
                    None => eprint!("{question} [y/N] "),
                }
                std::io::stdin().read_line(&mut answer)
            })?;
        }
        let answer = answer.trim().to_lowercase();
        terminal.is_all_confirmed |= terminal.capture.is_some() && answer.starts_with("all");
        ensure!(terminal.is_all_confirmed || ["y", "yes"].contains(&answer.as_str()), "nothing was changed");
        Ok(())
    })
}

/// Says how many rows a command changed, or would have.
pub fn report_change(format: Format, dry_run: bool, done: &str, count: u64) -> Result<()> {
    match (format.json, dry_run) {
        (true, _) => print_json(&serde_json::json!({ done: count, "dry_run": dry_run })),
        (false, true) => print(format!("{} would be {done}; nothing was changed", rows(count))),
        (false, false) => print(format!("{} {done}", rows(count))),
    }
}
