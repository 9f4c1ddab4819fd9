// What a conversation's messages mean. Answers that follow one another are attempts at the same question.

const MAX_TITLE_LENGTH = 100;

export function titleOf({ messages }) {
  if (!messages.length) return "New conversation";
  return messages[0].content.trim().split("\n")[0].slice(0, MAX_TITLE_LENGTH) || "An image";
}

/** Each `question` with its `attempts`. */
export function turnsOf(messages) {
  const turns = [];
  for (const message of messages) {
    if (message.role === "user") turns.push({ question: message, attempts: [] });
    else if (turns.length) turns.at(-1).attempts.push(message);
    else turns.push({ question: null, attempts: [message] });
  }
  return turns;
}

/** The attempt that counts as the answer. One that failed does not displace one that did not. */
export function answerOf({ attempts }) {
  const written = attempts.filter((attempt) => attempt.content);
  return written.findLast((attempt) => !attempt.error) ?? written.at(-1);
}

/** A question's answers go with it, or they would count as answers to the one before. */
export function goneWith(message, messages) {
  const turn = turnsOf(messages).find(({ question }) => question?.id === message.id);
  return [message, ...(turn?.attempts ?? [])];
}

export const isLastQuestion = ({ id }, messages) => turnsOf(messages).at(-1)?.question?.id === id;

function imagePart(url) {
  return url ? { type: "image_url", image_url: { url } } : { type: "text", text: "[image left out: it was lost]" };
}

function withImageParts({ images = [], ...message }, urls) {
  if (!images.length) return message;
  return { ...message, content: [...images.map((id) => imagePart(urls[id])), { type: "text", text: message.content }] };
}

/** The messages for the server, from which it is to answer the last question afresh. `urls` has the images. */
export function promptOf(messages, urls) {
  const turns = turnsOf(messages).filter((turn) => turn.question);
  const prompt = [];
  for (const turn of turns) {
    // Many templates refuse two user turns in a row, so a question that got no answer takes in the next.
    if (prompt.at(-1)?.role === "user") prompt.at(-1).content += `\n\n${turn.question.content}`;
    else prompt.push({ role: "user", content: turn.question.content, images: [] });
    prompt.at(-1).images.push(...(turn.question.images ?? []));
    const answer = answerOf(turn);
    if (answer && turn !== turns.at(-1)) {
      prompt.push({ role: "assistant", content: answer.content, reasoning_content: answer.reasoning || undefined });
    }
  }
  return prompt.map((message) => withImageParts(message, urls));
}
