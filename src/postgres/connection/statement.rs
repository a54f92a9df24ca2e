//! SQL templates and their arguments.
//!
//! A template has `{name}` holes for SQL from the settings and `$1` parameters for values. Values
//! travel as quoted literals, because the simple protocol is the only one that is both a single
//! round trip and safe behind every pooler.

use std::{
    fmt::Write,
    hash::{DefaultHasher, Hash, Hasher},
};

/// Stands for `$` in our own parameters, which a user's expression cannot then be mistaken for.
const PARAMETER: char = '\u{1}';

#[derive(Clone)]
pub struct Statement {
    sql: String,
    /// Named after its text, so that any relay that prepared this name prepared the same thing.
    pub name: String,
    /// A plain query whose result may not fit in the socket's buffers.
    pub is_bulky: bool,
}

impl Statement {
    pub fn new(sql: String) -> Self {
        let mut hasher = DefaultHasher::new();
        sql.hash(&mut hasher);
        Self { name: format!("outbox_{:016x}", hasher.finish()), sql, is_bulky: false }
    }

    /// As a function's argument, with its parameters left in place.
    pub fn as_literal(&self) -> Literal {
        self.sql.replace(PARAMETER, "$").as_str().into()
    }

    /// A statement with parameters and no holes.
    pub fn plain(template: &str) -> Self {
        Self::new(render(template, |_| None))
    }

    pub fn prepare(&self) -> String {
        format!("PREPARE {} AS {};", self.name, self.sql.replace(PARAMETER, "$"))
    }

    pub fn execute(&self, arguments: &[Literal]) -> String {
        let arguments: Vec<&str> = arguments.iter().map(|literal| literal.0.as_str()).collect();
        match arguments.as_slice() {
            [] => format!("EXECUTE {}", self.name),
            arguments => format!("EXECUTE {}({})", self.name, arguments.join(",")),
        }
    }

    pub fn inline(&self, arguments: &[Literal]) -> String {
        let mut pieces = self.sql.split(PARAMETER);
        let mut sql = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (digits, rest) = piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
            sql += &arguments[digits.parse::<usize>().expect("a parameter has a number") - 1].0;
            sql += rest;
        }
        sql
    }
}

/// Drops the comments and fills the holes in one pass, so what fills a hole is never expanded.
pub fn render<'a>(template: &str, hole: impl Fn(&str) -> Option<&'a str>) -> String {
    let lines: Vec<&str> = template.lines().filter(|line| !line.starts_with("--")).collect();
    fill(&lines.join("\n").replace('$', &PARAMETER.to_string()), hole)
}

pub fn fill<'a>(template: &str, hole: impl Fn(&str) -> Option<&'a str>) -> String {
    let mut pieces = template.split('{');
    let mut sql = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}').expect("a hole is closed");
        sql += hole(name).unwrap_or_else(|| panic!("nothing fills the hole {name}"));
        sql += rest;
    }
    sql
}

#[derive(Clone)]
pub struct Literal(pub String);

impl Literal {
    pub fn array(numbers: impl IntoIterator<Item = i64>) -> Self {
        let mut text = String::from("'{");
        for number in numbers {
            let _ = write!(text, "{number},");
        }
        Self(format!("{}}}'", text.trim_end_matches(',')))
    }

    /// An array that the server parses far faster than a list of literals. It ends with its last item that is not null.
    pub fn texts(items: impl IntoIterator<Item = Option<impl AsRef<str>>>) -> Self {
        let (mut text, mut end) = (String::from("E'{"), 4);
        for item in items {
            let Some(item) = item else {
                text += "NULL,";
                continue;
            };
            text.push('"');
            for piece in item.as_ref().split_inclusive(['"', '\\', '\'']) {
                let (start, escaped) = match piece.as_bytes().last() {
                    Some(b'"') => (&piece[..piece.len() - 1], r#"\\""#),
                    Some(b'\\') => (piece, r"\\\"),
                    Some(b'\'') => (piece, "'"),
                    _ => (piece, ""),
                };
                text.extend([start, escaped]);
            }
            text += "\",";
            end = text.len();
        }
        text.truncate(end - 1);
        Self(text + "}'")
    }

    pub fn words<'a>(words: impl IntoIterator<Item = &'a str>) -> Self {
        Self(format!("ARRAY[{}]::text[]", words.into_iter().map(quoted).collect::<Vec<_>>().join(",")))
    }
}

impl From<&str> for Literal {
    /// An E string means the same whatever `standard_conforming_strings` says.
    fn from(text: &str) -> Self {
        Self(format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''").replace('\0', "")))
    }
}

macro_rules! literal_from_display {
    ($($type:ty),*) => {$(
        impl From<$type> for Literal {
            fn from(value: $type) -> Self {
                Self(format!("'{value}'"))
            }
        }
    )*};
}
literal_from_display!(i64, usize, u32, f64, bool, jiff::Timestamp);

impl<T: Into<Literal>> From<Option<T>> for Literal {
    fn from(value: Option<T>) -> Self {
        value.map_or_else(|| Self("NULL".into()), Into::into)
    }
}

pub fn quoted(text: &str) -> String {
    Literal::from(text).0
}
