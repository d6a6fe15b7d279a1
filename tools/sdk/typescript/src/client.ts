// The way to one server.
import { readFileSync } from "node:fs";

import { Api } from "./api.js";
import { AuthenticationError, InvalidArgumentError } from "./errors.js";
import { Transport } from "./transport.js";

export interface ClientOptions {
  /** Default: AIRLOCK_URL. */
  url?: string;
  /** Default: AIRLOCK_API_KEY. */
  apiKey?: string;
  /** What to trust for an https URL. Default: AIRLOCK_CA_FILE, or else Node's roots. */
  caFile?: string;
  /** How long a call that finds the server away is repeated for. It has its effect only once. Default: 15 seconds. */
  retryForMs?: number;
}

const advice = `on the stack's machine, eval "$(airlock env)" sets it`;
const defaults = new Map<string, Client>();

/** Holds the connections to a server. Most programs need none of their own, and use the default. */
export class Client {
  /** All of the API's JSON routes. */
  readonly api: Api;
  /** @internal */
  readonly transport: Transport;

  constructor(options: ClientOptions = {}) {
    const url = (options.url ?? process.env.AIRLOCK_URL ?? "").trim();
    const apiKey = (options.apiKey ?? process.env.AIRLOCK_API_KEY ?? "").trim();
    const caFile = options.caFile ?? process.env.AIRLOCK_CA_FILE;
    if (!/^https?:\/\/./i.test(url)) throw new InvalidArgumentError(`AIRLOCK_URL must start with http:// or https://; ${advice}`);
    if (!/^[ -~]+$/.test(apiKey)) {
      throw new AuthenticationError(`AIRLOCK_API_KEY is missing, or has characters that no key has; ${advice}`);
    }
    const ca = caFile ? readFileSync(caFile) : undefined;
    this.transport = new Transport(new URL(url), apiKey, ca, options.retryForMs ?? 15_000);
    this.api = new Api(this.transport);
  }

  /** The shared client for the server that the environment names. */
  static default(): Client {
    const { AIRLOCK_URL, AIRLOCK_API_KEY, AIRLOCK_CA_FILE } = process.env;
    const settings = JSON.stringify([AIRLOCK_URL, AIRLOCK_API_KEY, AIRLOCK_CA_FILE]);
    const client = defaults.get(settings) ?? new Client();
    defaults.set(settings, client);
    return client;
  }

  /** Ends its connections. One that is idle keeps no program from exiting, so few need this. */
  close(): void {
    this.transport.close();
  }
}
