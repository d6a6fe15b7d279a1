// What a sandbox may reach.
import type { Api } from "./api.js";
import type * as models from "./models.js";
import type { CallOptions } from "./transport.js";

/** Each change keeps the other rules, and is in force when it returns. */
export class Egress {
  readonly #api: Api;
  readonly #id: string;

  /** @internal */
  constructor(api: Api, sandboxId: string) {
    this.#api = api;
    this.#id = sandboxId;
  }

  allow(...rules: string[]): Promise<models.EgressPolicy> {
    return this.#api.updateEgressRules({ sandbox_id: this.#id, allow: rules });
  }

  deny(...rules: string[]): Promise<models.EgressPolicy> {
    return this.#api.updateEgressRules({ sandbox_id: this.#id, deny: rules });
  }

  remove(...rules: string[]): Promise<models.EgressPolicy> {
    return this.#api.updateEgressRules({ sandbox_id: this.#id, remove: rules });
  }

  /** The narrowest rules that would allow what it was refused. */
  async suggest(): Promise<string[]> {
    return (await this.#api.listEgressSuggestions({ sandbox_id: this.#id })).allow;
  }

  log(options: CallOptions & { follow?: boolean } = {}): AsyncIterable<models.EgressLogEntry> {
    return this.#api.iterEgressLog({ sandbox_id: this.#id, follow: options.follow }, options);
  }

  /** The requests that wait for approval, if it was made with ask. */
  pending(): AsyncIterable<models.Approval> {
    return this.#api.iterApprovals({ sandbox_id: this.#id });
  }

  async approve(request: string, { always = false } = {}): Promise<void> {
    await this.#api.approveEgress({ id: request, always });
  }

  async reject(request: string): Promise<void> {
    await this.#api.rejectEgress({ id: request });
  }
}
