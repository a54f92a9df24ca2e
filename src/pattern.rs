//! Names with `*` in them, which stands for any text.

#[derive(Clone, Debug, PartialEq)]
pub struct Pattern(pub String);

impl Pattern {
    pub fn matches(&self, name: &str) -> bool {
        let Some((start, end)) = self.ends() else { return self.0 == name };
        let Some(mut rest) = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)) else { return false };
        let mut middle = self.0[start.len()..self.0.len() - end.len()].split('*');
        middle.all(|piece| rest.split_once(piece).inspect(|(_, after)| rest = after).is_some())
    }

    /// Whether some name matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        match self.ends().zip(other.ends()) {
            // A name can hold the middles of both, one after the other.
            Some(((start, end), (other_start, other_end))) => {
                (start.starts_with(other_start) || other_start.starts_with(start))
                    && (end.ends_with(other_end) || other_end.ends_with(end))
            }
            None => self.matches(&other.0) || other.matches(&self.0),
        }
    }

    /// What its one `*` stands for in this name.
    pub fn star_in<'a>(&self, name: &'a str) -> Option<&'a str> {
        let (start, end) = self.ends()?;
        name.strip_prefix(start)?.strip_suffix(end)
    }

    /// What comes before the first `*`, and after the last.
    fn ends(&self) -> Option<(&str, &str)> {
        Some((self.0.split_once('*')?.0, self.0.rsplit_once('*')?.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(letters: &[char], length: usize) -> Vec<String> {
        let longer = |text: &String| letters.iter().map(|letter| format!("{text}{letter}")).collect::<Vec<_>>();
        let by_length =
            std::iter::successors(Some(vec![String::new()]), |last| Some(last.iter().flat_map(longer).collect()));
        by_length.take(length + 1).flatten().collect()
    }

    #[test]
    fn two_patterns_overlap_exactly_if_some_name_matches_both() {
        let (names, patterns) = (texts(&['a', 'b'], 6), texts(&['a', 'b', '*'], 4).into_iter().map(Pattern));
        let patterns: Vec<_> = patterns.collect();
        for one in &patterns {
            let matched: Vec<_> = names.iter().filter(|name| one.matches(name)).collect();
            for other in &patterns {
                assert_eq!(one.overlaps(other), matched.iter().any(|name| other.matches(name)), "{one:?} {other:?}");
            }
        }
        let verdicts = ["a.b.c", "a..c", "a.c", "a.b.cd"].map(|name| Pattern("a.*.c".into()).matches(name));
        assert_eq!(verdicts, [true, true, false, false]);
    }
}
