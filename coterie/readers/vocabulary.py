"""The words that column names are made of, and the values that identify a column's content."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache

# Each concept's spellings, the most usual first. A name may join them, as in "kundennummer".
_SPELLINGS = {
    "id": "id uuid guid identifier",
    "number": "no number code key nr num nbr ref reference nummer numero codigo kod 号 编号 编码 "
    "番号 номер код",
    "user": "user usr benutzer utilisateur usuario 用户 ユーザー пользователь пользователя",
    "customer": "customer cust client household member shopper buyer purchaser consumer patron "
    "donor kunde kunden cliente klant klient klienta kund 客户 顾客 顧客 会员 买家 клиент клиента "
    "покупатель покупателя",
    "visitor": "visitor account contact person subscriber distinct profile reviewer loyalty",
    "anonymous": "anonymous anon pseudo cookie",
    "uid": "uid",
    "unique": "unique",
    "email": "email mail emailaddress correo courriel 邮箱 почта",
    "order": "order increment bestell bestellung auftrag auftrags commande pedido ordine "
    "zamowienia 订单 下单 注文 заказ заказа",
    "invoice": "invoice basket receipt bill ticket rechnung rechnungs facture factura чек чека",
    "transaction": "transaction tran trans txn trx tx charge 交易",
    "purchase": "purchase sale ordered purchased sold bought placed booking kauf achat compra "
    "venta 购买 покупки",
    "event": "event action behavior behaviour activity interaction feedback occurred ereignis "
    "evento 行为 событие",
    "view": "view viewed click clicked visit visited",
    "type": "type typ tipo 类型 тип",
    "timestamp": "timestamp datetime tstamp stamp zeitstempel",
    "time": "time ts epoch hour zeit uhrzeit heure hora 时间 日時 время",
    "date": "date at dt dat on datum fecha data 日期 日 дата",
    "day": "day",
    "created": "created create creation 创建",
    "paid": "paid processed captured success 实付",
    "payment": "payment financial pay zahlung zahlungs 支付 付款 оплаты",
    "item": "item product prod article listing movie content goods book artikel produkt produit "
    "producto produto prodotto articulo produktu 商品 产品 товар товара",
    "sku": "sku stockcode артикул",
    "variant": "variant variation",
    "barcode": "asin upc ean gtin isbn barcode",
    "handle": "handle",
    "title": "title titel titre titulo 标题",
    "name": "name nom nombre nome nazwa naam bezeichnung 名称 名 название наименование",
    "description": "description desc beschreibung descripcion descricao",
    "category": "category cat cate kategorie categorie categoria kategoria warengruppe 类目 类别 "
    "分类 品类 категория",
    "subcategory": "subcategory subcat subclass department genre",
    "value": "value wert valor valeur wartosc",
    "amount": "amount amt sum betrag summe montant importe monto importo bedrag kwota 金额 金額 "
    "сумма",
    "revenue": "revenue sales turnover gmv umsatz выручка",
    "spent": "spend spent",
    "total": "total gesamt totale totaal 总 合计 итого",
    "subtotal": "subtotal",
    "grand": "grand",
    "net": "net final netto",
    "line": "line lineitem row extended",
    "price": "price preis prix precio preco prezzo prijs cena 价格 单价 単価 цена",
    "list": "list original regular retail base",
    "gross": "gross brutto",
    "unit": "unit each einzel unitario unitaire",
    "quantity": "quantity qty units menge anzahl quantite cantidad quantidade quantita aantal "
    "ilosc 数量 количество",
    "currency": "currency wahrung devise moneda moeda waluta 币种 валюта",
    "status": "status statut estado stato 状态 статус",
    "state": "state outcome result",
    "shipping": "shipping ship shipped delivery delivered fulfillment fulfilment fulfilled",
    "cancel": "cancelled canceled cancel cancellation cancelation voided",
    "refund": "refunded refund refunds returned return",
    "billing": "billing",
    "cost": "cost fee fees",
    "subscription": "subscription membership",
    "session": "session page referrer",
    "message": "message insert",
    # Describes a person, as the columns of a customer file do.
    "personal": "first last phone birth birthday dob gender age marketing signup registered "
    "registration joined since vorname nachname",
    "history": "lifetime orders ltv clv",
    # No field has these words, so they rule a column out.
    "other": "tax taxes vat discount disc coupon profit margin tip balance points "
    "rating score weight latitude longitude lat lon lng duration percent pct ratio rate stock "
    "count staff employee cashier seller vendor supplier merchant store agent parent brand "
    "group segment method updated modified due expiry expires approved estimated release start "
    "end city country zip postal url image marital avg average min max",
    "": "e of per is has the de du del do da unix utc gmt local usd eur gbp dollar dollars ms",
}
_CONCEPTS = {
    spelling: (concept, rank)
    for concept, spellings in _SPELLINGS.items()
    for rank, spelling in enumerate(spellings.split())
}
_MAX_NAME_LENGTH = 80  # longer text is a cell of data
_CONTAINER_PREFIX = re.compile(
    r"^(?:(?:event_)?(?:properties|params)[._]|property_"
    r"|(?:data|payload|attributes|context|traits)\.)+"
)
_UNIT_SUFFIX = re.compile(r"(?<=.)[(\[][^()\[\]]*[)\]]$")
MINOR_UNIT = re.compile(r"(?i)(?<![a-z])(?:cents?|pence|micros)(?![a-z])")

# These match lower-case values.
EVENT_TYPE_PATTERN = (
    r"(?:^|[^a-z])(?:(?:page|product|item)?view(?:ed|s)?|pv|click(?:ed)?|(?:addto)?cart|buy|bought"
    r"|purchased?|checkout|fav(?:ou?rite)?|wishlist|impression|search|order(?:ed)?|sale|refund"
    r"|return|transaction|payment)(?:[^a-z]|$)"
)
REVERSED_STATUS_PATTERN = (
    r"cancel|refund|void|return|charge.?back|revers|storn|erstatt|annul|anul|rembours|reembols"
    r"|devuel|devolv|zwrot|取消|退款|退货|关闭|キャンセル|отмен|возвра"
)
# A status such as "partially refunded" or "return requested" does not reverse the sale.
NOT_REVERSED_PATTERN = r"partial|teil|request|denied|reject|^(?:not?|non|un)[ _-]?(?:can|re)|部分"
UNPAID_STATUS_PATTERN = (
    r"fail|declin|^denied|expired|abandon|unpaid|not.paid|draft|^rejected|incomplete|error|fraud"
    r"|trash|unsuccess|unavailable|fehlgeschlagen|失败|未付|待付|^(?:false|no)$"
)
SALE_STATUS_PATTERN = (
    r"paid|complet|succe|approv|ship|deliver|fulfil|process|pending|hold|authori|confirm|settled"
    r"|captur|closed|invoiced|await|^(?:true|yes|ok|open|new|done)$|bezahlt|完成|成功|оплачен"
)
FALSE_VALUES = ["false", "f", "no", "n", "0", "0.0"]
TRUE_VALUES = ["true", "t", "yes", "y", "1", "1.0"]


@dataclass(frozen=True)
class ColumnName:
    concepts: frozenset[str]
    unknown_count: int  # words that are not in the vocabulary
    spelling_rank: int  # 0 if every word has its most usual spelling


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, without spaces, punctuation or a trailing unit in brackets."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"[\W_]", "", _UNIT_SUFFIX.sub("", folded))


@lru_cache(maxsize=4_096)
def parse_column_name(name: str) -> ColumnName:
    """Return the concepts in `name`, whatever its case, accents and word separators."""
    if len(name) > _MAX_NAME_LENGTH:
        return ColumnName(frozenset(), 1, 0)
    text = _CONTAINER_PREFIX.sub("", name.strip()).replace("#", " no ")
    if not MINOR_UNIT.search(text):  # that unit changes what the column holds
        text = _UNIT_SUFFIX.sub("", text)
    text = re.sub("(?<=[a-zA-Z])[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    text = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFC", text)).casefold()
    tokens = re.findall(r"\d+|[^\W\d_]+", text.replace("ł", "l"))
    # The joined form comes first, because a separator may fall inside a word, as in "E-mail".
    joined = _split_words("".join(tokens))
    splits = [joined] if joined else list(map(_split_words, tokens))
    entries = [_CONCEPTS[word] for words in splits for word in words or ()]
    return ColumnName(
        frozenset(concept for concept, _ in entries if concept),
        sum(words is None for words in splits),
        sum(rank for concept, rank in entries if concept),
    )


def get_concepts(name: str) -> frozenset[str]:
    """Return the concepts in the column `name`."""
    return parse_column_name(name).concepts


def _split_words(text: str) -> tuple[str, ...] | None:
    """Return the fewest known words that `text` consists of, or None if there are none."""

    @cache
    def split_from(start: int) -> tuple[str, ...] | None:
        if start == len(text):
            return ()
        splits = (
            (text[start:end], *rest)
            for end in range(len(text), start, -1)
            if text[start:end] in _CONCEPTS and (rest := split_from(end)) is not None
        )
        return min(splits, key=len, default=None)

    return split_from(0)
