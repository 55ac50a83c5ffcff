"""Everything that is decided about a turn before it runs, as one value."""

import time

from msgspec import Raw, Struct

from proxy.bounds.memory import reserve
from proxy.engines.auth import UpstreamAuth
from proxy.engines.chat_request import sampling_fields
from proxy.engines.quirks import reshape_for
from proxy.engines.router import ModelRoute
from proxy.history.input import InputReader, TurnInput
from proxy.history.loaded import NO_HISTORY, LoadedHistory
from proxy.history.loader import HistoryLoader
from proxy.settings import LiveSettings, ModelSettings, Settings
from proxy.store.catalog import Owner
from proxy.store.store import Store
from proxy.store.turns import Address, NewTurn
from proxy.tools.registry import ToolRegistry
from proxy.translation.rewrites import users_new_modalities
from proxy.translation.rounds import without_reasoning
from proxy.translation.transcript import MessageStyle, Prompt, Transcript
from proxy.translation.views import modalities
from proxy.turn.admission import Ticket
from proxy.turn.copies import prompt_memory
from proxy.turn.toolsets import DeclaredTools, ToolsetCache
from proxy.wire.caller import Caller
from proxy.wire.codec import Json
from proxy.wire.errors import invalid, missing, quoted
from proxy.wire.ids import Locator, new_locator
from proxy.wire.items import ConfigurationUpdate
from proxy.wire.request import Options, ResponseRequest, TextFormat
from proxy.wire.response import new_response


class PromptSettings(Struct, frozen=True):
    """How a turn's chat requests are made, apart from their messages and tools."""

    fields: Json
    """The model, and the sampling fields that the caller set."""
    text_format: TextFormat | None
    style: MessageStyle


class TurnPlan(Struct, frozen=True):
    """A turn that is ready to run: who asks, which engines can answer, and with what history, tools and prompt."""

    caller: Caller
    options: Options
    settings: Settings
    """As they were for its tenant when the turn was planned."""
    model: ModelSettings
    route: ModelRoute
    history: LoadedHistory
    input: TurnInput
    tools: DeclaredTools
    prompt: PromptSettings
    address: Address
    """Where the turn will be stored."""
    response: Json
    """The Response before it has any output."""
    started: float

    @property
    def owner(self) -> Owner:
        return Owner(self.caller.account, self.caller.user_of(self.options.safety_identifier, self.options.user))

    def shown_messages(self, prompt: Prompt) -> list[Json]:
        """The messages of a prompt, as the caller may see them."""
        return without_reasoning(prompt.messages) if self.model.show_reasoning == "hidden" else prompt.messages

    def record(self, response: Json, tokens: int = 0) -> NewTurn:
        """The turn as it is stored, with this Response. `tokens` is how full it left the model's context."""
        parent, given = self.history.key, self.input
        return NewTurn(
            self.address, self.owner, response, given.items, parent, tokens, given.pooled_prefix, started=self.started
        )


class Planner:
    """Makes the plan for a request, or refuses the request."""

    def __init__(
        self,
        loader: HistoryLoader,
        inputs: InputReader,
        toolsets: ToolsetCache,
        registry: ToolRegistry,
        auth: UpstreamAuth,
        store: Store,
        settings: LiveSettings,
    ) -> None:
        self._loader = loader
        self._inputs = inputs
        self._toolsets = toolsets
        self._registry = registry
        self._auth = auth
        self._store = store
        self._settings = settings

    async def plan(
        self,
        ticket: Ticket,
        request: ResponseRequest,
        *,
        history: LoadedHistory | None = None,
        locator: Locator | None = None,
        compacts: bool = False,
        is_restart: bool = False,
    ) -> TurnPlan:
        """Admits a request, reads its history and input, and checks it.

        `history` is for a parent that is not in the store, and `locator` for a turn that has its id already. One
        that `compacts` may follow a history that is over the limit, and one that `is_restart` is in the store already.
        """
        caller, options = ticket.caller, request.options
        with ticket.cancel_scope:
            user = caller.user_of(options.safety_identifier, options.user)
            route = await ticket.admit(options.model, options.priority, user)
            history = history or await self._load_history(caller.tenant, options)
            compacts = compacts or bool(options.context_management and not options.is_warm_up)
            turn_input = await self._inputs.turn_input(caller.tenant, history, request.input, compacts=compacts)
            plan = self.assemble(caller, request, route, history, turn_input, locator)
            ticket.report.response_id = plan.response["id"]
            self._check(plan)
            if options.store and not is_restart and self._store.quota.applies_to(caller.account):
                await self._check_storage(plan)
            await reserve(prompt_memory(plan.options, plan.prompt.style, plan.tools, turn_input.transcript))
            # Any other turn does nothing until the engine that serves it has accepted the caller.
            if plan.tools.hosted or options.background or options.is_warm_up:
                await self._auth.verify(caller)
        return plan

    def assemble(
        self,
        caller: Caller,
        request: ResponseRequest,
        route: ModelRoute,
        history: LoadedHistory,
        turn_input: TurnInput,
        locator: Locator | None = None,
    ) -> TurnPlan:
        """The plan from its parts. It does no I/O and checks no limit, so it can also describe a stored turn."""
        settings, transcript = self._settings.current.for_tenant(caller.name), turn_input.transcript
        model = settings.for_model(request.options.model or route.model, route.model)
        request = request.with_defaults(model)
        tools = self._toolsets.parse(caller.tenant, request.tools, transcript.control_items)
        locator = locator or new_locator(history.tree)
        started = time.time()
        return TurnPlan(
            caller=caller,
            options=request.options,
            settings=settings,
            model=model,
            route=route,
            history=history,
            input=turn_input,
            tools=tools,
            prompt=_prompt_settings(
                caller, request, route.model, transcript, _style(route.model, model, transcript, settings)
            ),
            address=Address.of(caller.tenant, locator),
            response=new_response(locator.id("resp"), request, route.model, tools.echo, started),
            started=started,
        )

    async def _check_storage(self, plan: TurnPlan) -> None:
        size = plan.input.new_bytes + sum(len(echo) for echo in plan.response.values() if type(echo) in (Raw, str))
        await self._store.quota.check(
            plan.caller.account, size, lambda: self._store.turns.new_bytes(plan.record(plan.response))
        )

    async def _load_history(self, tenant: str, options: Options) -> LoadedHistory:
        if options.previous_response_id:
            return await self._loader.chain(tenant, options.previous_response_id)
        if options.conversation:
            return await self._loader.conversation(tenant, options.conversation)
        return NO_HISTORY

    def check_tools_again(self, plan: TurnPlan) -> None:
        """Refuses a queued turn whose hosted tools the settings no longer allow."""
        settings = self._settings.current.for_tenant(plan.caller.name)
        self._registry.check(plan.tools.hosted, plan.input.transcript, settings)

    def _check(self, plan: TurnPlan) -> None:
        """Refuses now whatever can be refused without I/O, so that even a background request gets its 400."""
        options, tools, transcript = plan.options, plan.tools, plan.input.transcript
        self._registry.check(tools.hosted, transcript, plan.settings)
        transcript.check_pairs(open_calls=options.is_warm_up)
        if (left_out := plan.prompt.style.left_out) and (
            refused := left_out.intersection(users_new_modalities(list(transcript.entries())))
        ):
            message = f"The model {quoted(plan.response['model'])} takes no {min(refused)} input."
            raise invalid("input", message, "invalid_image")
        # A hosted tool's functions may not be known yet, and `tool_choice` may name one.
        if not (options.is_warm_up or tools.hosted):
            tools.client.allowed_tools(options.tool_choice)


def _style(name: str, model: ModelSettings, transcript: Transcript, settings: Settings) -> MessageStyle:
    """It stays plain unless the history needs more, since any other style takes a copy of the messages."""
    return MessageStyle(
        reshape=reshape_for(name, settings),
        left_out=modalities(transcript).difference(model.input_modalities) if model.input_modalities else frozenset(),
        state_of=name if transcript.state_models - {name} else None,
    )


def _prompt_settings(
    caller: Caller, request: ResponseRequest, model: str, transcript: Transcript, style: MessageStyle
) -> PromptSettings:
    options = request.options
    text_format = options.text.format if options.text else None
    effort = options.reasoning.effort if options.reasoning else None
    for control in transcript.control_items:
        if isinstance(update := control.item, ConfigurationUpdate):
            if update.reasoning and update.reasoning.effort:
                effort = update.reasoning.effort
            if update.text and update.text.format:
                text_format = update.text.format
    if text_format and text_format.type == "json_schema" and text_format.json_schema is None:
        raise missing("text.format.schema")

    fields = sampling_fields(request) | {"model": model}
    if effort:
        fields["reasoning_effort"] = effort
    if caller.default_priority:
        fields.setdefault("priority", caller.default_priority)
    return PromptSettings(fields, text_format, style)
