// Talks to the gateway as the Vercel AI SDK's guides do, and prints what happened as JSON.

import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [first, second, weather] = JSON.parse(process.argv[2]);
const way = process.argv[3];
const models = {
  responses: () => openai("m"),
  unstored: () => openai("m"),
  chat: () => openai.chat("m"),
  messages: () => createAnthropic({ baseURL: process.env.OPENAI_BASE_URL })("m"),
};

const calls = [];
const get_weather = tool({
  description: "Tells the weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => {
    calls.push(city);
    return weather[city];
  },
});
const messages = [{ role: "user", content: first }];
const settings = { model: models[way](), tools: { get_weather }, stopWhen: stepCountIs(3) };
if (way === "unstored") settings.providerOptions = { openai: { store: false } };

const whole = await generateText({ ...settings, messages });
messages.push(...whole.responseMessages, { role: "user", content: second });
const streamed = await streamText({ ...settings, messages }).text;
console.log(JSON.stringify({ calls, answers: [whole.text, streamed] }));
