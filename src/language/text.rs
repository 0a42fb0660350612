//! The text of an answer as its tokens come: whole characters, up to the first stop string.

use super::vocabulary::Vocabulary;
use crate::Result;

pub(super) struct Text {
    /// The tokens that have been decoded, and the first of those that the next text may depend on.
    decoded: usize,
    lead_in: usize,
    stops: Vec<String>,
    /// Text that may turn out to start a stop string.
    held: String,
}

impl Text {
    pub(super) fn new(prompt_length: usize, stops: Vec<String>) -> Self {
        Self { decoded: prompt_length, lead_in: 0, stops, held: String::new() }
    }

    /// The text that can now be given, and whether a stop string ends it. `ids` are the prompt and
    /// the answer so far. With `is_last`, nothing is held back.
    pub(super) fn next(
        &mut self,
        vocabulary: &Vocabulary,
        ids: &[u32],
        is_last: bool,
    ) -> Result<(String, bool)> {
        let new = self.decode(vocabulary, ids, is_last)?;
        Ok(self.release(&new, is_last))
    }

    /// With the tokens before them, since a tokenizer may drop the space that starts a text.
    fn decode(&mut self, vocabulary: &Vocabulary, ids: &[u32], is_last: bool) -> Result<String> {
        let all = vocabulary.decode(&ids[self.lead_in..])?;
        if all.ends_with(char::REPLACEMENT_CHARACTER) && !is_last {
            return Ok(String::new());
        }
        let text = match all.strip_prefix(&vocabulary.decode(&ids[self.lead_in..self.decoded])?) {
            Some(text) => text.to_owned(),
            None => vocabulary.decode(&ids[self.decoded..])?,
        };
        if !text.is_empty() {
            (self.lead_in, self.decoded) = (self.decoded, ids.len());
        }
        Ok(text)
    }

    fn release(&mut self, new: &str, is_last: bool) -> (String, bool) {
        let mut text = std::mem::take(&mut self.held) + new;
        if let Some(start) = self.stops.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(start);
            return (text, true);
        }
        let may_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        if let Some(start) = text.char_indices().map(|(at, _)| at).find(may_stop)
            && !is_last
        {
            self.held = text.split_off(start);
        }
        (text, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_may_start_a_stop_string_is_held() {
        let mut text = Text::new(0, vec!["aab".to_owned(), "é!".to_owned()]);
        let given = ["xa", "a", "a", "cé", "!y"].map(|new| text.release(new, false));
        let wanted = [("x", false), ("", false), ("a", false), ("aac", false), ("", true)];
        assert_eq!(given, wanted.map(|(text, stops)| (text.to_owned(), stops)));
        assert_eq!(text.release("baa", true), ("baa".to_owned(), false));
    }
}
